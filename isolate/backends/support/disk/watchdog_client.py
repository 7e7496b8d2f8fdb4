"""The caller's handle on its watchdogs."""

from __future__ import annotations

import contextlib
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ....host import lifeline, sockets
from ....plan.host import python_environment
from .. import bundle
from ..launcher import records
from ..launcher.client import SECONDS_TO_ANSWER

if TYPE_CHECKING:
    from ..messages import WatchDirectory

_WATCHDOG = "backends.support.disk.watchdog"
_MODULES = ("linux.disk_usage", "backends.support.launcher.records", _WATCHDOG)
# A tree of millions of files is slow to remove.
_SECONDS_TO_REMOVE = 600


class Watchdogs(lifeline.Helper):
    """Making one does not wait for it, so that it starts while a backend does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control, theirs = sockets.pair()
        with ExitStack() as on_failure, theirs, bundle.as_file(*_MODULES) as code:
            on_failure.callback(self._control.close)
            self._control.settimeout(SECONDS_TO_ANSWER)
            super().__init__(
                bundle.command([sys.executable, "-I", "-S"], f"{_WATCHDOG}:main"),
                stdin=code,
                stdout=theirs.fileno(),
                env=python_environment(),
                control=self._control,
            )
            on_failure.pop_all()

    def start(self, orders: WatchDirectory, fds: Sequence[int], cleanup: ExitStack) -> socket.socket:
        """Return the line to a new watchdog, which closes when that has ended."""
        line, theirs = sockets.pair()
        cleanup.enter_context(line)
        with theirs, self._lock:
            records.send(self._control, orders, [theirs.fileno(), *fds])
        return line


_watchdogs = lifeline.Helpers[Watchdogs]()


def watchdogs() -> Watchdogs:
    return _watchdogs.get(Watchdogs)


def wait_for(line: socket.socket) -> None:
    line.settimeout(_SECONDS_TO_REMOVE)
    with contextlib.suppress(ConnectionError, TimeoutError):
        while line.recv(4096):
            pass
