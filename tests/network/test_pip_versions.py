import subprocess
import sys
import tomllib

import pytest

from isolate.packages import GUARDED_PIP, guarded_pip
from tests import host

BOUNDS = "pip>={}.{},<{}.{}".format(*guarded_pip.OLDEST, *guarded_pip.FIRST_UNTRIED)


def test_the_package_asks_for_the_pips_that_it_accepts():
    with open(f"{host.CHECKOUT}/pyproject.toml", "rb") as file:
        assert BOUNDS in tomllib.load(file)["project"]["dependencies"]


@pytest.mark.parametrize("version", ["23.2.1", "99.0.dev0"])
def test_another_pip_is_never_run(tmp_path, version):
    host.plant(tmp_path, {"pip/__init__.py": f"__version__ = {version!r}", "pip/__main__.py": "print('ran')"})
    argv = [sys.executable, "-P", GUARDED_PIP, "{}", tmp_path]
    done = subprocess.run(argv, env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"needs '{BOUNDS}'" in done.stderr
    assert version in done.stderr
