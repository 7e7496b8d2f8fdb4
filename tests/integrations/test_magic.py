import contextlib

import nbclient
import nbformat
import pytest

from tests.conformance import targets
from tests.test_examples import EXAMPLES

from .jupyter import Kernel, own_directories


@pytest.fixture(scope="module", autouse=True)
def _jupyter(tmp_path_factory):
    with own_directories(tmp_path_factory.mktemp("jupyter")):
        yield


@pytest.fixture(scope="module")
def kernel(_jupyter):
    with contextlib.closing(Kernel("python3")) as kernel:
        kernel.text("%load_ext isolate")
        yield kernel


def test_state_live_output_and_interrupt(kernel, backend):
    if not isinstance(backend, str):
        pytest.skip("a command line can only name a backend")
    kernel.text("given = [6]; secret = 1")
    kernel.text(f"%%isolate --backend {backend} -i given\nx = given[0]")
    assert kernel.text("%%isolate\n'secret' in dir()") == "False"
    # The interrupt is sent only when the output has come, so that has to be live.
    waiting = "%%isolate\nprint('waiting'); import time; time.sleep(300)"
    text = kernel.text(waiting, "error", on_output=kernel.interrupt_at("waiting"))
    assert text.endswith("waiting\nInterrupted.")
    assert kernel.text(f"%%isolate -b {backend} -o kept\nx * 7") == "42"
    assert kernel.text("kept.value, 'x' in dir()") == "(42, False)"
    assert "Timed out" in kernel.text("%%isolate --timeout 0.2\ntime.sleep(300)", "error")
    assert kernel.text("%%isolate\nx") == "6"
    assert "NameError" in kernel.text("%%isolate --reset\nx", "error")


def test_data_goes_in_and_comes_out(kernel):
    kernel.text("import pandas as pd; df = pd.DataFrame({'n': [1, 2]}, pd.date_range('2024', periods=2))")
    cell = "df['n'] *= 2\nday, total = df.index[0].date(), dict(\n    told=1,\n)\nearlier = {1}"
    kernel.text(f"%%isolate -e A=1 -i df -O df -O day -o total\n{cell}")
    kernel.text("%%isolate --output earlier\npass")
    assert kernel.text("print(list(df.n), day, total.ok, earlier)") == "[2, 4] 2024-01-01 True {1}\n"
    assert "df[0] is of type module" in kernel.text("%%isolate -O df\nimport os; df = [os]", "error")
    assert "ZeroDivisionError" in kernel.text("%%isolate -O df\ndf = 0; 1 / df", "error")
    assert kernel.text("len(df)") == "2"


def test_other_flags_give_another_sandbox(kernel):
    kernel.text("%%isolate -e A=1\nopen('mark', 'w').close()")
    assert kernel.text("%%isolate -e A=2 -l bash\nls; echo $A") == "2\n"
    assert kernel.text("%%isolate -e A=1 -l bash\nls; echo $A") == "mark\n1\n"


def test_outputs_are_sanitised(kernel):
    raw = {"text/plain": "t", "text/html": "<p onclick='mark()'>a</p>", "application/javascript": "mark()"}
    [(kind, content)] = kernel.run(f"%%isolate -e A=1\ndisplay({raw}, raw=True)")[1]
    assert (kind, set(content["data"])) == ("display_data", {"text/plain", "text/html"})
    assert "<p>a</p>" in content["data"]["text/html"]
    assert len(kernel.text("%%isolate\nprint('x' * 11_000_000)")) < 10 * 2**20 + 100


def test_a_result_displays_itself(kernel):
    code = "import isolate\nwith isolate.Sandbox() as sb: result = sb.run(r'print(\"<i>\\a\")')\nresult"
    data = kernel.run(code)[1][-1][1]["data"]
    assert data == {"text/plain": "<i>\\x07", "text/html": "<pre>&lt;i&gt;\\x07\n</pre>"}


def test_a_failure_shows_the_cells_own_traceback(kernel):
    text = kernel.text("%%isolate -e A=1\n1 / 0", "error")
    assert text.count('File "') == text.count('File "<cell') == 1
    assert "ZeroDivisionError" in text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--bakend gvisor", "--backend"),
        ("-e 'A", "No closing quotation"),
        ("-i absent", "no variable 'absent'"),
        ("-e A=1 -i exit", "cannot send 'exit'"),
        ("--timeout soon", "timeout"),
    ],
)
def test_bad_flags(kernel, flags, complaint):
    text = kernel.text(f"%%isolate {flags}\nprint('it ran')", "error")
    assert complaint in text
    assert "it ran" not in text


def test_a_bare_cell_does_not_fall_back_from_a_backend_that_failed(kernel):
    kernel.text("%%isolate -e A=1\n1")
    for flags in ("--backend gvisr", ""):
        assert "Did you mean 'gvisor'" in kernel.text(f"%%isolate {flags}\n1", "error")


@pytest.mark.timeout(400)
def test_the_example_notebook():
    notebook = nbformat.read(EXAMPLES / "depths.ipynb", 4)
    nbclient.execute(notebook, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    for name in ("landlock", "process", "container", "gvisor", "firecracker"):
        must_start = name == "process" or (name == "gvisor" and name in targets.chosen())
        assert f"{name}: the total is 285" in printed or (not must_start and f"{name} does not" in printed)
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    assert sum("<td>150</td>" in output.get("data", {}).get("text/html", "") for output in outputs) == 2
