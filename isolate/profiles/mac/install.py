"""Putting a profile where the host loads it at every boot, and loading it now. This takes root."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ...errors import PolicyError, UnsupportedError, printable
from ...host.atomic_file import AtomicFile
from ...linux import lsm
from . import APPARMOR_DIRECTORY

_PACKAGES = {"apparmor_parser": "apparmor", "semodule": "policycoreutils"}


def check_apparmor() -> None:
    if not lsm.has_apparmor():
        raise UnsupportedError("This kernel does not run AppArmor, so nothing was installed.")
    _find("apparmor_parser")


def apparmor(name: str, text: str) -> Path:
    """A profile that does not load, or cannot be written, leaves the earlier one in place."""
    check_apparmor()
    path = Path(APPARMOR_DIRECTORY, name)
    if path.is_dir() or (path.exists() and b"isolate's" not in path.read_bytes().partition(b"\n")[0]):
        raise PolicyError(f"--name: {path} is not one of isolate's profiles. Choose another name.")
    try:
        with contextlib.closing(AtomicFile(os.path.realpath(path))) as draft:
            draft.file.write(text.encode())
            draft.file.flush()  # a full disk has to show before the kernel gets what the next boot would not
            os.fchmod(draft.file.fileno(), 0o644)
            _run("apparmor_parser", "--replace", "--skip-cache", input=text)
            draft.publish()
    except OSError as error:
        raise UnsupportedError(f"{path} cannot be written: {error.strerror}. It is as it was.") from None
    return path


def selinux(text: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "isolate.cil")  # the file's name becomes the module's
        module.write_text(text)
        _run("semodule", "--install", str(module))


def _find(program: str) -> str:
    if os.geteuid():
        raise UnsupportedError(
            'Installing takes root. Run it as sudo "$(command -v isolate)" mac install ...'
        )
    path = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if not path:
        raise UnsupportedError(f"There is no {program} here. Install the package {_PACKAGES[program]}.")
    return path


def _run(program: str, *arguments: str, input: str = "") -> None:
    done = subprocess.run([_find(program), *arguments], input=input, capture_output=True, text=True)
    if done.returncode:
        raise UnsupportedError(f"{program} refused the profile: {printable(done.stderr.strip())}")
