"""Ending a process by its descriptor, which no later process with the same number can be taken for."""

from __future__ import annotations

import contextlib
import select

from ..shared import libc

_SECONDS_TO_DIE = 30
_SIGKILL = 9  # not every OS names it


def end(pidfd: int, number: int = _SIGKILL) -> None:
    """Send the signal, and return once it has gone. A PID namespace's first process goes last."""
    with contextlib.suppress(ProcessLookupError):
        libc.pidfd_send_signal(pidfd, number)
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    poll.poll(_SECONDS_TO_DIE * 1000)
