"""Pulling with skopeo, which needs no engine and honours the caller's logins, mirrors and trust policy."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile

from ..host import lifeline
from . import progress
from .budget import Budget
from .manifests import architecture
from .reference import Name
from .registries import is_loopback, pull_failure, qualified

_POLL_SECONDS = 0.25


def command(program: str, name: Name, folder: str) -> list[str]:
    return [
        program,
        "--override-os=linux",
        f"--override-arch={architecture()}",
        f"--tmpdir={os.path.dirname(folder)}",
        "copy",
        # Said either way, so that no configuration file can permit plain HTTP to another host.
        f"--src-tls-verify={'false' if is_loopback(name.host) else 'true'}",
        "--",
        f"docker://{qualified(name)}",
        f"dir:{folder}",  # Any other destination may rewrite the config, and so change the image's id.
    ]


def copy(program: str, name: Name, folder: str) -> None:
    """Download the manifest and the blobs into `folder`."""
    progress.say(f"Pulling {name}")
    terminal = progress.terminal()
    with tempfile.TemporaryFile(dir=os.path.dirname(folder)) as log, contextlib.ExitStack() as running:
        stdout = subprocess.DEVNULL if terminal is None else terminal
        process = lifeline.start(command(program, name, folder), running, stdout=stdout, stderr=log)
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            Budget().spend(_size(folder))
        if process.returncode:
            log.seek(0)
            reason = log.read().decode(errors="replace").rpartition("msg=")[2].replace('\\"', "'")
            raise pull_failure(name, "skopeo", reason or f"it ended with status {process.returncode}")


def _size(folder: str) -> int:
    size = 0
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):  # skopeo renames a blob once it is whole.
            size += os.lstat(f"{folder}/{name}").st_size
    return size
