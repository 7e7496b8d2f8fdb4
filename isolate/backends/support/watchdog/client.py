"""The caller's handle on its watchdog."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ....errors import BackendUnavailableError, printable
from ....host import lifeline, sockets
from ....linux.meter import Meter, TreeMeter
from ....plan.host import python_environment
from ....shared import libc, plain
from .. import bundle
from ..override import override
from .slot import MOST_SLOTS, SLOT_SIZE, Slot

if TYPE_CHECKING:
    import asyncio

    from ..messages import Wake, Watch, WatchedLimits

_MODULES = (
    "linux.meter",
    "linux.process_tree",
    "backends.gvisor.memory",
    *(f"backends.support.watchdog.{name}" for name in ("slot", "checks", "server")),
)
# Generous, since a loaded or emulated machine is slow rather than broken.
_SECONDS_TO_ANSWER = 120


class WatchdogProcess(lifeline.Helper):
    """Making one does not wait for it, so that it starts while a backend does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_greeted = False
        self._notices = -1
        self._listeners: dict[int, Callable[[], None]] = {}
        self._released: deque[int] = deque()
        self._slots_made = 0
        self._control, theirs = sockets.pair(socket.SOCK_SEQPACKET)
        with ExitStack() as on_failure, theirs:
            on_failure.callback(self._control.close)
            timeout = struct.pack("ll", _SECONDS_TO_ANSWER, 0)
            self._control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
            with open(libc.memfd_create("slots"), "r+b", buffering=0) as table:
                table.truncate(MOST_SLOTS * SLOT_SIZE)
                self._slots = mmap.mmap(table.fileno(), 0)
                socket.send_fds(self._control, [b"."], [table.fileno()])
            with bundle.as_file(*_MODULES) as code:
                super().__init__(
                    bundle.command([sys.executable, "-I", "-S"], "backends.support.watchdog.server:main"),
                    stdin=code,
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=python_environment(),
                    control=self._control,
                )
            on_failure.pop_all()

    def take_slot(
        self, loop: asyncio.AbstractEventLoop, on_news: Callable[[], None], cleanup: ExitStack
    ) -> tuple[int, Slot]:
        """`on_news` is called on `loop` when a slot may have news, and when the watchdog is lost."""
        with self._lock:
            self._greet(loop)
            # The watchdog lets go of a slot a moment after its sandbox has gone, or never, if that hangs.
            if self._released and self._slot(self._released[0]).is_taken:
                self._released.rotate(-1)
            if self._released and not self._slot(self._released[0]).is_taken:
                number = self._released.popleft()
            elif self._slots_made < MOST_SLOTS:
                number, self._slots_made = self._slots_made, self._slots_made + 1
            else:
                raise BackendUnavailableError(
                    f"One process can have {MOST_SLOTS} sandboxes open at once.", "Close some."
                )
            self._slots[number * SLOT_SIZE : (number + 1) * SLOT_SIZE] = bytes(SLOT_SIZE)
            cleanup.callback(self._release_slot, number)
            self._listeners[number] = on_news
        return number, self._slot(number)

    def _release_slot(self, number: int) -> None:
        with self._lock:
            self._listeners.pop(number, None)
            self._released.append(number)

    def _slot(self, number: int) -> Slot:
        return Slot.from_buffer(self._slots, number * SLOT_SIZE)

    def watch(self, number: int, pid: int, meter: Meter | None, limits: WatchedLimits) -> None:
        """`pid` is the sandbox's first process. With no `meter`, the others are known by their descent."""
        with ExitStack() as cleanup:
            pidfd = libc.pidfd_open(pid)
            cleanup.callback(os.close, pidfd)
            if meter is None:
                root = os.open("/", os.O_PATH)
                cleanup.callback(os.close, root)
                meter = TreeMeter(root, cleanup, agent=pid, ancestor=pid)
            kind, arguments = type(meter).__name__, meter.arguments()
            self._slot(number).is_taken = True
            try:
                orders: Watch = {
                    "op": "watch",
                    "slot": number,
                    "meter": kind,
                    "arguments": arguments,
                    **limits,
                }
                self._send(orders, [pidfd, meter.root])
            except OSError as error:
                self._slot(number).is_taken = False
                raise _unavailable(f"it takes no orders ({error})") from None

    def wake(self, number: int) -> None:
        """Have it look at the sandbox's memory now. If it is lost, the listeners hear of that."""
        with contextlib.suppress(OSError):
            self._send({"op": "wake", "slot": number}, (), socket.MSG_DONTWAIT)

    def _send(self, message: Watch | Wake, fds: Sequence[int], flags: int = 0) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        self._control.sendmsg([plain.encode(message)], rights, flags | socket.MSG_NOSIGNAL)

    def _greet(self, loop: asyncio.AbstractEventLoop) -> None:
        """No code may run before it is ready."""
        if self._is_greeted:
            return
        assert self.process.stderr
        if self.is_stopped:
            raise _unavailable("it has stopped")
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        # The greeting stays in the socket, so that an interrupted caller finds it again.
        if [events for _, events in poll.poll(_SECONDS_TO_ANSWER * 1000)] != [select.POLLIN]:
            self.process.kill()
            words = printable(self.process.stderr.read().decode(errors="replace").strip()[-1000:])
            self.stop()
            raise _unavailable(words or "it exited or hung")
        # The loop's own copy, which no other thread closes while the loop waits on it.
        self._notices = os.dup(self._control.fileno())
        loop.call_soon_threadsafe(loop.add_reader, self._notices, self._on_readable, loop)
        self._is_greeted = True
        self.process.stderr.close()

    def _on_readable(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            is_lost = not os.read(self._notices, 1)
        except OSError:
            is_lost = True
        if is_lost:
            self.is_stopped = True
            loop.remove_reader(self._notices)
            notices, self._notices = self._notices, -1
            os.close(notices)
        for on_news in list(self._listeners.values()):
            on_news()

    @override
    def stop(self) -> None:
        super().stop()
        assert self.process.stderr
        self.process.stderr.close()

    @override
    def disown(self) -> None:
        super().disown()
        assert self.process.stderr
        self.process.stderr.close()
        if self._notices >= 0:
            os.close(self._notices)


_watchdogs = lifeline.Helpers[WatchdogProcess]()


def watchdog_process() -> WatchdogProcess:
    return _watchdogs.get(WatchdogProcess)


def _unavailable(cause: str) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"The watchdog's process ({sys.executable}) cannot hold the sandbox's limits: {cause}.",
        "Check that the host has memory and processes to spare, then try again.",
    )
