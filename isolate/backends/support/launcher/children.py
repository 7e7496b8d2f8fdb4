"""The fork server's children, of which two may be spares: made ahead of need, on another core.

The *blank* spare has its namespaces and nothing else. The other has also built a root, which holds
only the system's own files. Each waits on its line for a setup socket, and serves one sandbox at most.
"""

from __future__ import annotations

import errno
import os
import select

from ....guest import workload
from ....linux import namespaces
from ....shared import libc
from ....shared.c_modules import signal, socket
from ...landlock.supervisor import lifecycle
from . import child, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..messages import SpawnRequest

    Only = Callable[[int], int] | None


class Process:
    """The signal `ending` ends all of its sandbox."""

    def __init__(self, pid: int, ending: int) -> None:
        self.pid, self.pidfd, self.ending = pid, libc.pidfd_open(pid), ending


class Spare:
    """It exits when its line is closed, as the server's death does too."""

    def __init__(self, process: Process, line: socket.socket) -> None:
        self.process, self.line = process, line


class Children:
    """With an `obstacle`, no namespaces can be made. For `only`, see `server.main`."""

    def __init__(self, poll: select.epoll, obstacle: OSError | None, only: Only) -> None:
        self._poll, self._obstacle, self._only = poll, obstacle, only
        self._by_pidfd: dict[int, Process] = {}
        self._blank: Spare | None = None
        self._with_root: Spare | None = None
        self._ticket = 0  # the number of the request that it was made for
        self._starts = 0
        self.wants_blank = False

    def spawn(self, request: SpawnRequest, setup: int) -> Process:
        """A child that has a copy of `setup`."""
        flags = namespaces.SANDBOX if self._only else request["flags"]
        if flags and self._obstacle:
            raise OSError(self._obstacle.errno, self._obstacle.strerror)
        if self._only or flags != namespaces.SANDBOX:
            return self._start(flags, setup)
        if "ticket" in request:
            if not self._with_root or self._ticket != request["ticket"]:
                raise OSError(errno.ESRCH, "the spare has gone")
            spare, self._with_root = self._with_root, None
            return _hand_over(spare, setup)
        self._starts += 1
        self.wants_blank = self._starts > 1  # many callers start only one
        blank, self._blank = self._blank, None
        if request.get("ahead"):
            self.drop_spare_with_root()
            self._with_root, self._ticket = blank or self._clone_spare(), request["number"]
            records.send(self._with_root.line, {}, [setup])
            return self._with_root.process
        try:
            return _hand_over(blank, setup) if blank else self._start(flags, setup)
        except ConnectionError:  # it has only just died
            return self._start(flags, setup)

    def replace_blank(self) -> None:
        self.wants_blank = False
        try:
            self._blank = self._clone_spare()
        except OSError:
            return  # the next start meets the same shortage, and reports it

    def drop_spare_with_root(self) -> None:
        if self._with_root:
            self._with_root.line.close()
            self._with_root = None

    def reap(self, pidfd: int) -> None:
        process = self._by_pidfd.pop(pidfd)
        self._poll.unregister(pidfd)
        os.waitpid(process.pid, 0)
        os.close(pidfd)
        if self._with_root and self._with_root.process is process:
            self.drop_spare_with_root()
        if self._blank and self._blank.process is process:
            self._blank.line.close()
            self._blank = None

    def end_all(self) -> None:
        for process in self._by_pidfd.values():
            os.kill(process.pid, process.ending)
        for process in self._by_pidfd.values():
            os.waitpid(process.pid, 0)

    def _start(self, flags: int, setup: int) -> Process:
        become = (self._only or child.main) if flags else lifecycle.main
        return self._clone(flags, lambda: become(setup))

    def _clone_spare(self) -> Spare:
        ours, theirs = socket.socketpair()
        try:
            libc.prctl(libc.PR_SET_NAME, child.SPARE_NAME)  # so that it never shows as anything else
            # Its mount namespace is a copy of the host's mounts, so it makes that when it gets its orders.
            flags = namespaces.SANDBOX & ~namespaces.CLONE_NEWNS
            return Spare(self._clone(flags, lambda: child.stand_by(theirs.detach())), ours)
        except OSError:
            ours.close()
            raise
        finally:
            libc.prctl(libc.PR_SET_NAME, child.USUAL_NAME)
            theirs.close()

    def _clone(self, flags: int, main: Callable[[], int]) -> Process:
        pid = namespaces.clone(flags) if flags else os.fork()
        if pid == 0:
            workload.finish(main)
        try:
            process = Process(pid, signal.SIGKILL if flags else signal.SIGTERM)
        except OSError:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
        self._by_pidfd[process.pidfd] = process
        self._poll.register(process.pidfd, select.EPOLLIN)
        return process


def _hand_over(spare: Spare, setup: int) -> Process:
    try:
        records.send(spare.line, {}, [setup])
    finally:
        spare.line.close()
    return spare.process
