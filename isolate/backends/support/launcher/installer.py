"""Installing the root-owned launcher and its AppArmor profiles."""

from __future__ import annotations

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from ....errors import UnsupportedError
from ....profiles import mac
from ....profiles.mac import install as loading
from . import installation
from .installation import HOME, RUNSC_LINK

_ENV, _PYTHON = "/usr/bin/env", "/usr/bin/python3"


def profile(runsc: str | None) -> str:
    return mac.launcher(HOME, os.path.realpath(_ENV), runsc and os.path.realpath(runsc))


def install(runsc: str | None) -> Path:
    loading.check_apparmor()
    for path in filter(None, (_ENV, _PYTHON, runsc)):
        if not os.path.isfile(path):
            raise UnsupportedError(f"The launcher needs {path}, and there is no such file. Install it.")
        _check_only_root_can_change(path)
    _check_only_root_can_change(HOME)
    mask = os.umask(0o022)
    try:
        loading.apparmor("isolate-launcher", profile(runsc))
        os.makedirs(HOME, exist_ok=True)
        Path(RUNSC_LINK).unlink(missing_ok=True)
        if runsc:
            os.symlink(os.path.realpath(runsc), RUNSC_LINK)
        return _write_files()
    finally:
        os.umask(mask)


def _write_files() -> Path:
    """The directory appears whole, since callers use it as soon as it is there."""
    target = Path(installation.directory())
    with tempfile.TemporaryDirectory(dir=HOME) as work:
        new = Path(work, "new")
        for name, text in {**installation.sources(), "launcher": installation.script(_ENV, _PYTHON)}.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_text(text, "utf-8")
        (new / "launcher").chmod(0o755)
        if subprocess.run([_PYTHON, "-IS", "-m", "compileall", "-q", new]).returncode:
            raise UnsupportedError(f"{_PYTHON} cannot compile the launcher. It takes Python 3.11 or later.")
        shutil.rmtree(target, ignore_errors=True)
        new.rename(target)
    return target / "launcher"


def _check_only_root_can_change(path: str) -> None:
    real = Path(path).resolve()
    for part in filter(Path.exists, (real, *real.parents)):
        status = part.stat()
        if status.st_uid or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise UnsupportedError(
                f"Others than root can change {part}, and could so take the launcher's rights. Give it to "
                "root, with no write permission for its group or others."
            )
