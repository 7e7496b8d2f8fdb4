"""Installing the root-owned launcher and its AppArmor profiles."""

from __future__ import annotations

import os
import stat
import subprocess
import tempfile
from pathlib import Path

from ....errors import UnsupportedError
from ....host.atomic_directory import replace_directory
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
        return _install(runsc)
    except OSError as error:
        raise UnsupportedError(f"The launcher cannot be written to {HOME}: {error.strerror}.") from None
    finally:
        os.umask(mask)


def _install(runsc: str | None) -> Path:
    """All is written and the profile loaded before anything is replaced, so a failure changes nothing."""
    target = Path(installation.directory())
    os.makedirs(HOME, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as work:
        new, link = Path(work, "new"), Path(work, "runsc")
        _write_files(new)
        if runsc:
            link.symlink_to(os.path.realpath(runsc))
        loading.apparmor("isolate-launcher", profile(runsc))
        replace_directory(target, new)
        if runsc:
            link.replace(RUNSC_LINK)
        else:
            Path(RUNSC_LINK).unlink(missing_ok=True)
    return target / "launcher"


def _write_files(directory: Path) -> None:
    for name, text in {**installation.sources(), "launcher": installation.script(_ENV, _PYTHON)}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8")
    (directory / "launcher").chmod(0o755)
    if subprocess.run([_PYTHON, "-IS", "-m", "compileall", "-q", directory]).returncode:
        raise UnsupportedError(f"{_PYTHON} cannot compile the launcher. It takes Python 3.11 or later.")
    for path in filter(Path.is_file, directory.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _check_only_root_can_change(path: str) -> None:
    real = Path(path).resolve()
    for part in filter(Path.exists, (real, *real.parents)):
        status = part.stat()
        if status.st_uid or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise UnsupportedError(
                f"Others than root can change {part}, and could so take the launcher's rights. Give it to "
                "root, with no write permission for its group or others."
            )
