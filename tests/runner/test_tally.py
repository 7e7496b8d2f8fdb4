import os
import subprocess
import sys

from tests.host import CHECKOUT, plant
from tools.runner import tally

TESTS = """
import os, pytest

@pytest.fixture
def bad_end():
    yield
    raise OSError

def test_passes(): pass
def test_fails(): assert 0
def test_fails_at_its_end(bad_end): pass
def test_never(): pytest.skip("no way")
def test_never_either(): pytest.skip("no way")

@pytest.mark.skipif(os.environ["WHO"] == "user", reason="it takes root")
def test_for_root(): pass
"""


def test_the_count_over_two_sessions(tmp_path):
    plant(tmp_path, {"test_a.py": TESTS, "test_b.py": "import absent", "pytest.ini": "", "tally": ""})
    env = {"PYTHONPATH": str(CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    env[tally.VARIABLE] = str(tmp_path / "tally")
    for who, options in (
        ("user", ["--continue-on-collection-errors"]),
        ("root", ["test_a.py", "-k", "ver or root"]),
    ):
        argv = [sys.executable, "-m", "pytest", "-p", "tools.runner.tally", *options]
        subprocess.run(argv, cwd=tmp_path, env={**os.environ, **env, "WHO": who})
    assert tally.summary({"job": tally.read(tmp_path / "tally")}) == [
        "Skipped:",
        "     2 no way",
        "Failed:",
        "  job: test_b.py",
        "  job: test_a.py::test_fails",
        "  job: test_a.py::test_fails_at_its_end",
        "2 passed, 3 failed, 2 skipped",
    ]
