"""No test falls between the jobs of `tests/run`."""

import pytest

from tests import selection
from tests.host import CHECKOUT
from tools.runner.jobs import MODES


@pytest.mark.parametrize("mode", ["ci", "all"])
def test_each_part_has_exactly_one_job(mode):
    calls = [call for job in MODES[mode].values() for call in job if call[1] == "tests-user"]
    parts = [part for call in calls for part in call[-1].removeprefix("--parts=").split(",")]
    assert sorted(parts) == sorted([*selection.BACKENDS, "rest"])


def test_all_runs_each_session_that_ci_runs():
    ci, everything = ({call[1] for job in MODES[mode].values() for call in job} for mode in ("ci", "all"))
    assert ci <= everything


@pytest.mark.parametrize("part", ["process", "gvisor", "rest"])
def test_ci_runs_a_new_test_once_as_whoever_can(part):
    name = "new/test_new.py::test_new"
    assert selection.takes("ci", name, part, as_root=False)
    assert not selection.takes("ci", name, part, as_root=True)
    assert selection.takes("ci", name, part, as_root=True, user_skipped=True)


@pytest.mark.parametrize("name", selection.SLOW_ON_GVISOR)
def test_what_ci_leaves_out_on_gvisor_runs_on_process_and_in_all(name):
    assert (CHECKOUT / f"tests/{name}.py").exists()
    as_root = name.startswith("integrations/")
    assert not selection.takes("ci", name, "gvisor", as_root=as_root)
    assert selection.takes("ci", name, "process", as_root=as_root)
    assert selection.takes("all", name, "gvisor", as_root=as_root)


@pytest.mark.parametrize(
    "entry", sorted({*selection.SHORT, *selection.SLOWEST, *selection.AS_ROOT_TOO, *selection.QUICK})
)
def test_each_entry_names_a_test(entry):
    start, _, function = entry.partition("::")
    files = (CHECKOUT / "tests").glob(f"{start}*")
    assert any(f"def {function or 'test_'}" in file.read_text() for file in files if file.suffix == ".py")
