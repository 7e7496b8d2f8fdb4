"""Unpack Debian's copy of CPython's regression tests. Installing it could upgrade the system's Python."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tools.runner import CACHE, say
from tools.runner.packages import as_root, installed_version, output, unpacked, update_lists

PYTHON = "/usr/bin/python3"
# It holds the package `test`.
SUITE = CACHE / "cpython-tests"


def unpack():
    if SUITE.exists():
        return
    python = Path(PYTHON).resolve().name
    package, version = f"lib{python}-testsuite", installed_version(python)
    say(f"Unpacking {package} to {SUITE}")
    if not output("apt-cache", "madison", package):
        update_lists()
    if version in output("apt-cache", "madison", package).split():
        package += f"={version}"
    with unpacked(package) as files, tempfile.TemporaryDirectory() as folder:
        stage = Path(folder, "suite")
        # The runner and its helpers come with Python itself.
        for root in Path("/"), files:
            shutil.copytree(root / "usr/lib" / python / "test", stage / "test", dirs_exist_ok=True)
        # Some files are wrong on purpose, so this fails.
        subprocess.run([PYTHON, "-m", "compileall", "-qq", "-s", stage, "-p", SUITE, stage], check=False)
        as_root("mkdir", "-p", CACHE)
        as_root("cp", "--recursive", "--preserve=timestamps", stage, SUITE)
        as_root("chmod", "-R", "a+rX", SUITE)


if __name__ == "__main__":
    unpack()
