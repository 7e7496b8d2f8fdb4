"""Sockets on the sandbox's loopback, joined to channels: the way to the host's proxy, and forwards."""

from __future__ import annotations

import errno
import struct

from ..shared import frames
from ..shared.c_modules import socket
from ..shared.constants import MOST_CONNECTIONS
from ..shared.multiplexer import STDIN, STDOUT, WINDOW, Channel, Multiplexer
from .loop import READ, WRITE, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..shared.messages import DialRequest

_BACKLOG = 1024
# To close on a client that is still sending would reset it, before it has read why it was refused.
_LINGER = 2.0
_PAUSE_AFTER_FAILURE = 0.1

_heap_is_kept = False


def _keep_heap() -> None:
    """Once glibc has freed a block this large, it stops handing the heap back and faulting it in again."""
    global _heap_is_kept
    if not _heap_is_kept:
        _heap_is_kept = bool(bytes(2 * WINDOW))


class Relay:
    """END on a lane is a half-close, and a message from either side is a reset."""

    def __init__(
        self,
        loop: Loop,
        connected: socket.socket,
        channel: Channel,
        on_done: Callable[[], None] | None = None,
    ) -> None:
        """`on_done` is given for a channel of our own, which it is for the host to close."""
        self._loop = loop
        self._socket = connected
        self._fd = connected.fileno()
        self._channel = channel
        self._on_done = on_done
        self._outgoing, self._incoming = (STDIN, STDOUT) if on_done else (STDOUT, STDIN)
        self._reading = self._writing = True
        self._lost = False
        _keep_heap()
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel.on_change = self._advance
        self._advance()

    def _advance(self) -> None:
        channel = self._channel
        self._write(may_end=not channel.messages)  # before a reset too, as a server's last words come first
        if channel.messages:
            channel.messages.clear()
            self._close(reset=True)
        if self._reading and (channel.closed or len(channel.lanes[self._outgoing].buffer) < frames.MAX_DATA):
            self._loop.watch(self._fd, READ, self._read)
        elif self._reading:
            self._loop.unwatch(self._fd, READ)
        if self._writing:
            return
        if self._reading:
            if channel.closed:
                self._loop.call_later(_LINGER, self._stop_lingering)
            return
        self._close()
        if channel.closed or not self._on_done:
            channel.on_change = None
            (self._on_done or channel.close)()

    def _read(self) -> None:
        try:
            data = self._socket.recv(frames.MAX_DATA)
        except BlockingIOError:
            return
        except OSError:
            self._channel.send({"reset": True})
            self._close()
        else:
            if data:
                self._channel.write(self._outgoing, data)
                if self._channel.closed:
                    return
            else:
                self._channel.end(self._outgoing)
                self._reading = False
                self._loop.unwatch(self._fd, READ)
        self._advance()

    def _write(self, may_end: bool) -> None:
        channel, lane = self._channel, self._channel.lanes[self._incoming]
        if self._writing:
            try:
                while lane.buffer:
                    channel.skip(self._incoming, self._socket.send(lane.buffer))
                if may_end and (channel.closed or lane.ended):
                    self._writing = False
                    self._socket.shutdown(socket.SHUT_WR)
            except BlockingIOError:
                self._loop.watch(self._fd, WRITE, self._advance)
                return
            except OSError:
                self._writing = False
            self._loop.unwatch(self._fd, WRITE)
        # The peer has gone. What it wrote first is still passed on, and then the host is told.
        if not self._writing and lane.buffer:
            channel.skip(self._incoming)
            self._lost = True
        if self._lost and not self._reading:
            self._lost = False
            self._channel.send({"reset": True})

    def _stop_lingering(self) -> None:
        self._close()
        self._advance()

    def _close(self, reset: bool = False) -> None:
        if self._fd < 0:
            return
        self._loop.cancel(self._stop_lingering)
        self._loop.unwatch(self._fd, READ)
        self._loop.unwatch(self._fd, WRITE)
        if reset:
            self._channel.lanes[self._outgoing].buffer.clear()
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()
        self._fd = -1
        self._reading = self._writing = False


class ProxyListener:
    """The proxy's port. Each connection to it becomes a channel to the host."""

    def __init__(self, loop: Loop, multiplexer: Multiplexer, port: int, files: dict[str, str]) -> None:
        for path, text in files.items():
            with open(path, "x") as file:
                file.write(text)
        self._loop = loop
        self._multiplexer = multiplexer
        self._open = 0
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", port))
        self._socket.listen(_BACKLOG)
        self._socket.setblocking(False)
        self._watch()

    def _watch(self) -> None:
        if self._open < MOST_CONNECTIONS:
            self._loop.watch(self._socket.fileno(), READ, self._accept)

    def _accept(self) -> None:
        self._loop.unwatch(self._socket.fileno(), READ)
        try:
            client = socket.socket(fileno=self._socket._accept()[0])  # type: ignore[attr-defined]
        except OSError:  # out of descriptors, most likely
            self._loop.call_later(_PAUSE_AFTER_FAILURE, self._watch)
            return
        self._open += 1
        Relay(self._loop, client, self._multiplexer.open({"op": "connect"}), self._on_done)
        self._watch()

    def _on_done(self) -> None:
        self._open -= 1
        self._watch()


class ForwardedConnection:
    """A connection through a forward. A server on `localhost` may be listening at either address."""

    def __init__(self, loop: Loop, channel: Channel) -> None:
        self._loop = loop
        self._channel = channel
        self._request: DialRequest = channel.request
        self._untried = [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]
        self._try_next()

    def _try_next(self) -> None:
        while self._untried:
            family, address = self._untried.pop(0)
            try:
                self._socket = socket.socket(family)
            except OSError:
                continue
            self._socket.setblocking(False)
            if self._socket.connect_ex((address, self._request["port"])) in (0, errno.EINPROGRESS):
                self._loop.watch(self._socket.fileno(), WRITE, self._on_answer)
                return
            self._socket.close()
        self._channel.close()

    def _on_answer(self) -> None:
        self._loop.unwatch(self._socket.fileno(), WRITE)
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._socket.close()
            self._try_next()
        else:
            Relay(self._loop, self._socket, self._channel)
