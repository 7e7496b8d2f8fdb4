"""Sockets on the sandbox's loopback, joined to channels: the way to the host's proxy, and forwards."""

from __future__ import annotations

import struct
import time

from ..shared import frames
from ..shared.c_modules import socket
from ..shared.constants import PEER_PREFIX, SERVICE_ADDRESS
from ..shared.multiplexer import STDIN, STDOUT, WINDOW, Channel
from .loop import READ, WRITE, Loop
from .loopback import Dial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..shared.messages import DialRequest
    from .redirect import Redirect

# To close on a client that is still sending would reset it, before it has read why it was refused.
_LINGER = 2.0
_PAUSE_BETWEEN_TRIES = 0.1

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


def forward(loop: Loop, channel: Channel, redirect: Redirect | None) -> None:
    """A connection from a peer, or through a forward. A server on `localhost` may be at either address."""
    request: DialRequest = channel.request
    port, is_peer = request["port"], "source" in request
    deadline = time.monotonic() + request.get("wait", 0)

    def dial() -> None:
        Dial(
            loop,
            [SERVICE_ADDRESS] if is_peer else ["127.0.0.1", "::1"],
            port,
            carry_on,
            unredirected=bool(redirect and redirect.diverts(port)),
            source=f"{PEER_PREFIX}{request['source']}" if is_peer else "",
        )

    def carry_on(server: socket.socket | None) -> None:
        if server:
            Relay(loop, server, channel)
        elif time.monotonic() < deadline and not channel.messages:
            loop.call_later(_PAUSE_BETWEEN_TRIES, dial)
        else:
            channel.close()

    dial()
