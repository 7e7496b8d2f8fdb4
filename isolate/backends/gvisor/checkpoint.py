"""Saving a running gVisor sandbox with `runsc checkpoint`."""

from __future__ import annotations

import os
import subprocess
import sys

from ...errors import BackendUnavailableError, printable
from ..support import bundle
from ..support.checkpoint_files import CheckpointFiles

_NSENTER = "backends.gvisor.nsenter"
_SECONDS_TO_SAVE = 600
_REMEDY = (
    "If the cache's disk is full, free some space or set ISOLATE_CACHE. Otherwise have the code close what "
    "the message names, or use fork(memory=False)."
)


def save(pidfd: int, runsc: list[str], id: str, saved_files: CheckpointFiles) -> None:
    """`pidfd` is the running `runsc`'s, and `runsc` the start of its command line. The guest goes on."""
    with saved_files.inbox() as inbox:
        # Uncompressed, it is restored several times as quickly.
        options = [f"--image-path=/proc/self/fd/{inbox}", "--leave-running", "--compression=none"]
        nsenter = bundle.command([sys.executable, "-I", "-S"], f"{_NSENTER}:main")
        try:
            done = subprocess.run(
                [*nsenter, str(pidfd), *runsc, "checkpoint", *options, id],
                input=bundle.pack("linux.namespaces", _NSENTER),
                capture_output=True,
                pass_fds=[pidfd, inbox],
                env={},
                timeout=_SECONDS_TO_SAVE,
                start_new_session=True,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise BackendUnavailableError(
                f"runsc did not finish its checkpoint within {_SECONDS_TO_SAVE} s.", _REMEDY
            ) from None
        if done.returncode:
            words = printable(done.stderr.decode(errors="replace").strip()[:600])
            raise BackendUnavailableError(f"runsc could not take a checkpoint: {words}", _REMEDY)
        for name in os.listdir(inbox):
            saved_files.keep(name, inbox)
