"""The watchdog's process. Its stdin holds its bundle, and its stdout is the control socket."""

from __future__ import annotations

import heapq
import itertools
import mmap
import os
import resource
import select
import struct
import time
from contextlib import ExitStack, suppress

from ....linux.meter import Meter, TreeMeter
from ....shared import libc, plain
from ....shared.c_modules import signal, socket
from ...gvisor.memory import GvisorMeter
from .checks import LONGEST_INTERVAL, SHORTEST_INTERVAL, Watched
from .slot import SLOT_SIZE, Slot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..messages import Wake, Watch
    from .checks import Check

_METERS: dict[str, Callable[..., Meter]] = {kind.__name__: kind for kind in (Meter, TreeMeter, GvisorMeter)}
_LARGEST_MESSAGE = 1024
_LONGEST_SLEEP = 3600.0


class Sandbox:
    """It is watched until its first process has gone. `root` is its own root directory, or the host's."""

    def __init__(self, server: Server, orders: Watch, pidfd: int, root: int) -> None:
        self.number, self.pidfd = orders["slot"], pidfd
        self.cleanup = ExitStack()
        for fd in pidfd, root:
            self.cleanup.callback(os.close, fd)
        meter = _METERS[orders["meter"]](root, self.cleanup, **orders["arguments"])
        slot = Slot.from_buffer(server.slots, self.number * SLOT_SIZE)
        watched = self.watched = Watched(slot, orders["reply_timeout"], meter, server.notify, self.kill)
        self.checks = {"deadlines": watched.deadlines()}
        if lifetime := orders["lifetime"]:
            self.checks["lifetime"] = watched.lifetime(lifetime)
        if limit := orders["memory"]:
            self.checks["memory"] = watched.memory(lambda: meter.memory_in_use(limit), limit, meter)
        if cpus := orders["cpus"]:
            self.checks["cpus"] = watched.cpu(cpus)
        self.checks = {name: watched.guarded(check) for name, check in self.checks.items()}

    def kill(self) -> None:
        """Where we may not, as under an engine of another user's, the caller still can."""
        with suppress(ProcessLookupError, PermissionError):
            libc.pidfd_send_signal(self.pidfd, signal.SIGKILL)


class Server:
    def __init__(self) -> None:
        self._control = socket.socket(fileno=1)
        self._owner = libc.pidfd_open(os.getppid())
        self._poll = select.epoll()
        self._by_pidfd: dict[int, Sandbox] = {}
        self._by_slot: dict[int, Sandbox] = {}
        # Each check's next look. An entry in the queue counts only while it is that check's turn.
        self._queue: list[tuple[float, int, Check]] = []
        self._turns: dict[Check, int] = {}
        self._numbers = itertools.count()
        table = self._receive()[1][0]
        self.slots = mmap.mmap(table, 0)
        os.close(table)

    def notify(self) -> None:
        """If the socket is full, the caller has notices enough."""
        with suppress(BlockingIOError, ConnectionError):
            self._control.send(b".", socket.MSG_DONTWAIT)

    def serve(self) -> None:
        """Return when the owner has died or cut the line. A fork of the owner may hold the socket open."""
        for fd in self._owner, self._control.fileno():
            self._poll.register(fd, select.EPOLLIN)
        self.notify()
        try:
            while True:
                wait = self._queue[0][0] - time.monotonic() if self._queue else _LONGEST_SLEEP
                ready = [fd for fd, _ in self._poll.poll(min(max(wait, 0), _LONGEST_SLEEP))]
                if self._owner in ready:
                    return
                for fd in self._by_pidfd.keys() & ready:
                    self._forget(self._by_pidfd[fd])
                if self._control.fileno() in ready:
                    self._obey()
                self._look()
        finally:
            for sandbox in self._by_pidfd.values():
                sandbox.kill()

    def _receive(self) -> tuple[bytes, list[int]]:
        data, rights, flags, _ = self._control.recvmsg(_LARGEST_MESSAGE, socket.CMSG_SPACE(8))
        if not data or flags & socket.MSG_CTRUNC:
            raise EOFError
        return data, [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed)]

    def _obey(self) -> None:
        data, fds = self._receive()
        message: Watch | Wake = plain.decode(data)
        if message["op"] == "watch":
            sandbox = Sandbox(self, message, *fds)
            self._by_pidfd[sandbox.pidfd] = self._by_slot[sandbox.number] = sandbox
            self._poll.register(sandbox.pidfd, select.EPOLLIN)
            for check in sandbox.checks.values():
                self._schedule(check, SHORTEST_INTERVAL)
        elif woken := self._by_slot.get(message["slot"]):
            woken.watched.active_until = time.monotonic() + LONGEST_INTERVAL
            if woken.checks["memory"] in self._turns:
                self._schedule(woken.checks["memory"], SHORTEST_INTERVAL)

    def _look(self) -> None:
        now = time.monotonic()
        while self._queue and self._queue[0][0] <= now:
            _, turn, check = heapq.heappop(self._queue)
            if self._turns.get(check) == turn:
                del self._turns[check]
                if (seconds := next(check, None)) is not None:
                    self._schedule(check, seconds)

    def _schedule(self, check: Check, seconds: float) -> None:
        turn = self._turns[check] = next(self._numbers)
        heapq.heappush(self._queue, (time.monotonic() + seconds, turn, check))

    def _forget(self, sandbox: Sandbox) -> None:
        self._poll.unregister(sandbox.pidfd)
        del self._by_pidfd[sandbox.pidfd], self._by_slot[sandbox.number]
        for check in sandbox.checks.values():
            self._turns.pop(check, None)
        # Long waits, as for a lifetime, would otherwise keep what has gone.
        if len(self._queue) > 2 * len(self._turns):
            self._queue = sorted(entry for entry in self._queue if self._turns.get(entry[2]) == entry[1])
        sandbox.cleanup.close()
        sandbox.watched.slot.is_taken = False


def main() -> int:
    libc.prctl(libc.PR_SET_NAME, b"isolate-watchdog")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with suppress(EOFError, ConnectionError):
        Server().serve()
    return 0
