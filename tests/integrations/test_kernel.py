import contextlib
import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from isolate.notebook import messages
from isolate.notebook.kernel import install

from .jupyter import PATIENCE, Kernel, install_kernel, own_directories


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with own_directories(tmp_path_factory.mktemp("jupyter")) as root:
        (root / "data").mkdir()
        (root / "data/given.txt").write_text("granted")
        (root / "canary.txt").write_text("not granted")
        yield root


@pytest.fixture(scope="module")
def kernel(home, backend):
    if not isinstance(backend, str):
        pytest.skip("a command line can only name a backend")
    done = install_kernel("--backend", backend, "--mount", "data:/data", "-e", "COLOUR=red", cwd=home)
    assert done.returncode == 0, done.stderr
    # Jupyter starts a kernel in the notebook's directory. Nothing there may be imported on the host.
    notebooks = home / backend
    notebooks.mkdir()
    (notebooks / "click.py").write_text("raise SystemExit('imported from beside the notebook')")
    started = Kernel(f"isolate-{backend}", cwd=notebooks, env=dict(os.environ, HOST_ONLY="1"))
    with contextlib.closing(started):
        yield started


def test_the_code_runs_inside_with_the_policy(kernel, home):
    assert kernel.text("import os; os.environ['COLOUR'], 'HOST_ONLY' in os.environ") == "('red', False)"
    assert kernel.text("!cat /data/given.txt") == "granted"
    assert kernel.text(f"os.path.exists('{home}/canary.txt'), os.getcwd()") == "(False, '/workspace')"


def test_it_is_a_whole_ipython(kernel):
    client = kernel.client
    assert client.kernel_info(reply=True, timeout=PATIENCE)["content"]["language_info"]["name"] == "python"
    assert kernel.text("otter = input('who? '); otter", stdin_hook=lambda _: client.input("me")) == "'me'"
    kernel.text("%config Completer.use_jedi = False")  # Jedi would first parse its type stubs, at length
    assert client.complete("ott", reply=True, timeout=PATIENCE)["content"]["matches"] == ["otter"]
    assert "str" in client.inspect("otter", reply=True, timeout=PATIENCE)["content"]["data"]["text/plain"]
    assert "number of items" in kernel.run("len?")[0]["payload"][0]["data"]["text/plain"]
    [(_, picture)] = kernel.run("from PIL import Image; Image.new('RGB', (2, 2))")[1]
    assert set(picture["data"]) == {"text/plain", "image/png"}
    assert "ZeroDivisionError" in kernel.text("1 / 0", "error")
    assert client.hb_channel.is_beating()


def test_an_interrupt_keeps_the_state(kernel):
    code = "x = 6; print('waiting', flush=True); import time; time.sleep(300)"
    assert "KeyboardInterrupt" in kernel.text(code, "error", on_output=kernel.interrupt_at("waiting"))
    assert kernel.text("x * 7") == "42"


def test_nothing_active_reaches_jupyter(kernel):
    reply, outputs = kernel.run("""
from IPython.display import HTML, Javascript
import comm
comm.create_comm("jupyter.widget", {"state": {}})
get_ipython().set_next_input("another cell", replace=True)
html = HTML("<p onclick='mark()'>a</p><script>mark()</script>")
display(Javascript("mark()"), html, metadata={"isolated": 1})
""")
    assert [kind for kind, _ in outputs] == ["display_data"] * 2
    assert "<p>a</p>" in outputs[1][1]["data"]["text/html"]
    assert "mark()" not in json.dumps(outputs)
    assert (reply["payload"], outputs[1][1]["metadata"]) == ([], {})
    assert "passed limits.output" in kernel.text("print('x' * 11_000_000)")


@pytest.mark.parametrize("junk", [None, "text", [[]], {}, -1, {"status": [], "data": {"text/html": {}}}])
def test_any_content_gives_a_well_formed_message(junk):
    for rule in (*messages.BROADCASTS.values(), *messages.REPLIES.values(), messages.INPUT_REQUEST):
        fields = rule({}).keys()
        for content in (junk, dict.fromkeys([*fields, "extra"], junk)):
            assert rule(content).keys() == fields


def test_a_kernel_that_dies_is_seen_to_and_restarts_empty(kernel):
    kernel.text("open('mark', 'w').close()")
    kernel.client.execute("import os; os._exit(1)")
    assert kernel.manager.provisioner.process.wait(PATIENCE) == 0
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(PATIENCE)
    assert kernel.text("import os; os.listdir()") == "[]"


def test_the_kernel_ends_with_jupyter():
    assert install_kernel("--name", "orphan").returncode == 0
    script = """
import os, jupyter_client.manager as m
manager, client = m.start_new_kernel(90, "orphan")
print("up", flush=True)
os._exit(0)
"""
    # The kernel inherits the pipe, so this returns only once it has gone.
    assert subprocess.check_output([sys.executable, "-c", script], timeout=PATIENCE) == b"up\n"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--backend", "gvisr"], "Did you mean 'gvisor'"),
        (["--name", "../up"], "--name"),
        (["--timeout", "5"], "until it is interrupted"),
        (["--syscalls", "strict"], "'strict' forbids"),
        (["--env", "PYTHONHOME=/absent"], "no ipykernel"),
    ],
)
def test_a_kernel_that_could_not_work_is_not_installed(flags, complaint, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    done = install_kernel(*flags)
    assert done.returncode in (2, 125)
    assert complaint in done.stderr
    assert not os.listdir(tmp_path)


def test_a_spec_that_cannot_be_written_leaves_the_earlier_one(tmp_path, monkeypatch):
    directory = Path(install(["--first"], "Mine", "Mine", str(tmp_path)))
    assert directory == tmp_path / "share/jupyter/kernels/mine"
    assert (directory / "kernel.json").stat().st_mode == 0o100644
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    with pytest.raises(OSError, match="No space"):
        install(["--second"], "mine", "Mine", str(tmp_path))
    assert ["--first" in path.read_text() for path in directory.iterdir()] == [True]


def test_without_the_flag_pip_says_what_would_allow_it(kernel):
    assert "--install" in kernel.text("%pip install absent-here", "error")


def test_with_the_flag_the_host_installs(index, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path))
    index.add("otter", "1.0")
    assert install_kernel("--install", "--name", "installing").returncode == 0
    with contextlib.closing(Kernel("installing")) as kernel:
        assert "No matching distribution" in kernel.text("!pip install absent", "error")
        assert "installed otter-1.0" in kernel.text("%pip install -q otter")
        assert kernel.text("import otter; otter.VERSION") == "'1.0'"
