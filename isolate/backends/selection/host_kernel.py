"""Hosts on which no wall can be built, named before a start fails in a way that blames something else."""

from __future__ import annotations

import errno
import functools
import os

from ...errors import BackendUnavailableError
from ...shared import libc

# The same on x86-64 and arm64.
_PIDFD_OPEN = {"pidfd_open": 434}
_MOUNT_CALLS = {"open_tree": 428, "mount_setattr": 442}
# gVisor gives this made-up date as the time at which it was built.
_GVISOR_BUILD = "Sun Jan 10 15:06:54 PST 2016"


def check() -> None:
    if cause := _why_unfit():
        raise BackendUnavailableError(
            cause,
            "Run on Linux 5.14 or later, such as in a VM, or use backend='container' with an engine on "
            "another machine.",
        )


@functools.cache
def _why_unfit() -> str | None:
    host = os.uname()
    is_gvisor = _GVISOR_BUILD in host.version or "gvisor" in host.release
    # Elsewhere the landlock backend does without the mount calls, but gVisor has no Landlock.
    needed = _PIDFD_OPEN | _MOUNT_CALLS if is_gvisor else _PIDFD_OPEN
    if not (lacking := ", ".join(name for name, number in needed.items() if _is_absent(number))):
        return None
    if is_gvisor:
        return f"This host is itself a gVisor sandbox, which lacks what isolate needs: {lacking}."
    return f"This host's kernel, Linux {host.release}, lacks {lacking}, or a seccomp profile hides it."


def _is_absent(number: int) -> bool:
    try:
        libc.call("syscall", number, -1, -1, -1, -1, -1)  # arguments that no kernel accepts
    except OSError as error:
        return error.errno == errno.ENOSYS
    return False
