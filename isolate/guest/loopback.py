"""The agent's own connections to the workload's servers: for a forward, and ahead of a listed host's port."""

from __future__ import annotations

import errno
import struct

from ..shared import frames
from ..shared.c_modules import socket
from ..shared.constants import UNREDIRECTED_PORTS
from .loop import READ, WRITE, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MOST_TRIES = 64

_turn = 0


class Dial:
    """Calls `on_done` with a socket that is connected to one of `addresses`, or with None.

    One that is `unredirected` comes from a port that the redirect leaves alone. `source` is its address.
    """

    def __init__(
        self,
        loop: Loop,
        addresses: list[str],
        port: int,
        on_done: Callable[[socket.socket | None], object],
        *,
        unredirected: bool,
        source: str = "",
    ) -> None:
        self._loop = loop
        self._untried = addresses
        self._port = port
        self._on_done = on_done
        self._unredirected = unredirected
        self._source = source
        self._try_next()

    def _try_next(self) -> None:
        while self._untried:
            if self._begin(self._untried.pop(0)):
                self._loop.watch(self._socket.fileno(), WRITE, self._on_answer)
                return
        self._on_done(None)

    def _begin(self, address: str) -> bool:
        for _ in range(_MOST_TRIES):
            try:
                self._socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            except OSError:
                return False
            self._socket.setblocking(False)
            try:
                if self._unredirected:
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    self._socket.bind((self._source, _next_port(self._port)))
                elif self._source:
                    self._socket.bind((self._source, 0))
                self._socket.connect((address, self._port))
            except OSError as error:
                if error.errno != errno.EINPROGRESS:
                    self._socket.close()
                    if self._unredirected and error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                        continue
                    return False
            return True
        return False

    def _on_answer(self) -> None:
        self._loop.unwatch(self._socket.fileno(), WRITE)
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._socket.close()
            self._try_next()
        else:
            self._on_done(self._socket)


def _next_port(destination: int) -> int:
    """Not the `destination` itself, or the socket would connect to itself."""
    global _turn
    first, last = UNREDIRECTED_PORTS
    _turn = (_turn + 1) % (last - first + 1)
    return _next_port(destination) if first + _turn == destination else first + _turn


def reset(connected: socket.socket) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connected.close()


class Splice:
    """Copies both ways between two sockets, until both have ended or either breaks."""

    def __init__(self, loop: Loop, one: socket.socket, other: socket.socket) -> None:
        self._loop = loop
        self._peers = {one: other, other: one}
        # By its source, for each way that is still open.
        self._unsent = {one: b"", other: b""}
        for source in self._peers:
            source.setblocking(False)
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._wait(source)

    def _wait(self, source: socket.socket) -> None:
        waited, event = (self._peers[source], WRITE) if self._unsent[source] else (source, READ)
        self._loop.watch(waited.fileno(), event, lambda: self._copy(source))

    def _copy(self, source: socket.socket) -> None:
        sink = self._peers[source]
        self._loop.unwatch(source.fileno(), READ)
        self._loop.unwatch(sink.fileno(), WRITE)
        try:
            data = self._unsent[source] = self._unsent[source] or source.recv(frames.MAX_DATA)
        except BlockingIOError:
            self._wait(source)
            return
        except OSError:
            self._close(reset)
            return
        try:
            if data:
                self._unsent[source] = data[sink.send(data) :]
            else:
                sink.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            data = b""  # the sink has gone, and its last words are still passed on
        if data:
            self._wait(source)
            return
        del self._unsent[source]
        if not self._unsent:
            self._close(socket.socket.close)

    def _close(self, close: Callable[[socket.socket], None]) -> None:
        for each in self._peers:
            self._loop.unwatch(each.fileno(), READ)
            self._loop.unwatch(each.fileno(), WRITE)
            close(each)
