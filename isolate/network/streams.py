"""Two-way byte streams with one small interface: a channel, a socket, and TLS over either.

None reads ahead, and each write waits for room, so a connection holds little more than its channel's window.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import struct
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from ..shared import frames
from ..shared.multiplexer import LANES, STDIN, STDOUT, Channel
from .channels import Channels

T = TypeVar("T")

# Of what the guest has sent, this much is in hand at a time. The rest stays under flow control.
_PIECE = 64 * 1024
# A fast peer must not keep the reactor to itself.
_READS_PER_TURN = 4
_UNUSED_LANES = [lane for lane in LANES if lane not in (STDIN, STDOUT)]


class ByteStream(Protocol):
    """A stream that breaks raises `OSError`."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""

    async def write(self, data: bytes) -> None: ...

    async def end(self) -> None:
        """Write no more. Reading goes on."""


class ChannelStream:
    """A socket in the guest, which the agent relays."""

    def __init__(self, connection: Channels, channel: Channel, *, ours: bool) -> None:
        self.last_active = time.monotonic()
        self._connection = connection
        self._channel = channel
        self._ours = ours
        self._incoming, self._outgoing = (STDOUT, STDIN) if ours else (STDIN, STDOUT)
        self._news = asyncio.Event()
        self._broken = False
        with connection.held():
            channel.on_change = self._on_change
            self._on_change()

    def _on_change(self) -> None:
        # The only message is that the guest's socket was reset.
        self._broken |= bool(self._channel.messages or self._connection.ending)
        self._channel.messages.clear()
        for lane in _UNUSED_LANES:
            self._channel.lanes[lane].buffer.clear()  # nothing would ever read it
        if asyncio._get_running_loop() is self._connection.loop:
            self._news.set()
        else:
            self._connection.loop.call_soon_threadsafe(self._news.set)

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            self._news.clear()
            await self._news.wait()

    async def read(self) -> bytes:
        lane = self._channel.lanes[self._incoming]
        await self._until(lambda: lane.buffer or lane.ended or self._broken or self._channel.closed)
        with self._connection.held():
            data = self._channel.read(self._incoming, _PIECE)
            if lane.owed:
                self._connection.flush()
        if not data and not lane.ended:
            raise ConnectionResetError
        self.last_active = time.monotonic()
        return data

    async def write(self, data: bytes) -> None:
        lane = self._channel.lanes[self._outgoing]
        await self._until(lambda: len(lane.buffer) < frames.MAX_DATA or self._broken or self._channel.closed)
        if self._broken or self._channel.closed:
            raise ConnectionResetError
        if lane.ending:
            raise BrokenPipeError  # the agent would take it for a violation
        with self._connection.held():
            self._channel.write(self._outgoing, data)
        if len(data) >= _PIECE:
            self._connection.flush()
        else:
            self._connection.loop.call_soon(self._connection.flush)  # a head and its body then go together
        self.last_active = time.monotonic()

    async def end(self) -> None:
        with self._connection.held():
            self._channel.end(self._outgoing)
            self._connection.flush()

    async def broken(self) -> None:
        await self._until(lambda: self._broken)

    async def closed(self) -> None:
        await self._until(lambda: self._channel.closed or self._connection.ending)

    def close(self, *, reset: bool) -> None:
        """With `reset`, what is still queued is dropped, and the guest's socket gets an error."""
        with self._connection.held():
            if reset:
                self._channel.lanes[self._outgoing].buffer.clear()
                self._channel.send({"reset": True})
            if not self._ours:
                self._channel.close()
            self._connection.flush()


class SocketStream:
    """A TCP connection on the host."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._reads = 0
        self._loop = asyncio.get_running_loop()
        connected.setblocking(False)
        with contextlib.suppress(OSError):  # it has been reset already, which the first read will tell
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def read(self) -> bytes:
        self._reads += 1
        if self._reads % _READS_PER_TURN == 0:
            await asyncio.sleep(0)
        while True:
            try:
                return self._socket.recv(frames.MAX_DATA)
            except BlockingIOError:
                await self._ready(self._loop.add_reader, self._loop.remove_reader)

    async def write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except BlockingIOError:
                await self._ready(self._loop.add_writer, self._loop.remove_writer)

    async def _ready(self, watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
        ready, fd = asyncio.Event(), self._socket.fileno()
        watch(fd, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(fd)

    async def end(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether it is still open, with nothing to read."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self, *, reset: bool = False) -> None:
        if reset:
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()


class Rewound:
    """A stream that can be looked into, and can take back what was read too early."""

    def __init__(self, stream: ByteStream, unread: bytes = b"") -> None:
        self._unread = bytearray(unread)
        self._stream = stream
        self.write = stream.write
        self.end = stream.end

    async def read(self) -> bytes:
        data = bytes(self._unread)
        self._unread.clear()
        return data or await self._stream.read()

    async def peek(self, size: int) -> bytearray:
        """All that has come, once that is `size` bytes or more. It is good until the next call."""
        while len(self._unread) < size:
            data = await self._stream.read()
            if not data:
                raise EOFError
            self._unread += data
        return self._unread

    async def take(self, size: int) -> bytes:
        data = bytes((await self.peek(size))[:size])
        del self._unread[:size]
        return data


class TlsStream:
    """A client if it has a `server_name` to verify, and otherwise a server."""

    def __init__(self, stream: ByteStream, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self._stream = stream
        self._received, self._to_send = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._received, self._to_send, server_name is None, server_name)
        self._sending = asyncio.Lock()
        self._ended = False

    async def shake_hands(self) -> TlsStream:
        await self._drive(self._tls.do_handshake)
        await self._send()
        return self

    async def read(self) -> bytes:
        try:
            records = [await self._drive(lambda: self._tls.read(_PIECE))]
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
            return b""  # many servers just hang up; HTTP's own framing tells a reply that was cut short
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while records[-1] and self._received.pending:
                records.append(self._tls.read(_PIECE))
        return b"".join(records)

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._send()

    async def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        with contextlib.suppress(ssl.SSLError):  # it would wait for the peer's farewell
            self._tls.unwrap()
        await self._send()
        await self._stream.end()

    async def _drive(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._send()
            if data := await self._stream.read():
                self._received.write(data)
            else:
                self._received.write_eof()

    async def _send(self) -> None:
        if self._to_send.pending:
            async with self._sending:
                await self._stream.write(self._to_send.read())


async def race(*works: Coroutine[Any, Any, Any], until: str = asyncio.FIRST_COMPLETED) -> list[bool]:
    """Run `works` side by side, and return which finished. None is left running, and a failure is raised."""
    tasks = list(map(asyncio.create_task, works))
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        await cancel(*tasks)
    for task in done:
        task.result()
    return [task in done for task in tasks]


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Return when they have unwound, even if this task is cancelled meanwhile: they may be using a socket."""
    interruption = None
    for task in tasks:
        task.cancel()
    while not all(task.done() for task in tasks):
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            interruption = error
    for task in tasks:
        if not task.cancelled():
            task.exception()  # or asyncio would log it as lost
    if interruption:
        raise interruption


async def splice(one: ByteStream, other: ByteStream) -> None:
    """Copy both ways, until both have ended or either breaks."""
    await race(_copy(one, other), _copy(other, one), until=asyncio.FIRST_EXCEPTION)


async def _copy(source: ByteStream, sink: ByteStream) -> None:
    # A peer that has stopped reading may still have a last word on its way, which the other copy delivers.
    while data := await source.read():
        try:
            await sink.write(data)
        except ConnectionError:
            return
    with contextlib.suppress(OSError):
        await sink.end()
