"""The engine's attach connection, as a stream to the agent."""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...errors import printable
from ...host import sockets

# The engine puts this before each piece of output: which stream it is from, and its length.
_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1
_LAST_WORDS = 2000
_PIECE = 65536


class AttachStream:
    """Gives the container's stdout, and keeps the end of its stderr. It holds back no output."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.read_fd = self.write_fd = connection.fileno()
        self._connection = connection
        self._header = b""
        self._source = self._remaining = 0
        self._stderr = b""

    def read(self, size: int) -> bytes:
        try:
            data = memoryview(self._connection.recv(size))
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None
        if not data:
            return b""
        pieces = []
        while data:
            if not self._remaining:
                missing = _HEADER.size - len(self._header)
                self._header, data = self._header + data[:missing], data[missing:]
                if len(self._header) == _HEADER.size:
                    self._source, self._remaining = _HEADER.unpack(self._header)
                    self._header = b""
                continue
            piece, data = data[: self._remaining], data[self._remaining :]
            self._remaining -= len(piece)
            if self._source == _STDOUT:
                pieces.append(piece)
            else:
                self._stderr = (self._stderr + piece)[-_LAST_WORDS:]
        if not pieces:
            raise BlockingIOError
        return b"".join(pieces)

    def write(self, data: memoryview) -> int:
        try:
            return self._connection.send(data)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def last_words(self) -> str:
        return printable(self._stderr.decode(errors="replace").strip())

    def exchange(self, request: bytes, seconds: float) -> bytes:
        """Send `request`, and wait for one short line. `EOFError` if the stream ends or overruns it."""
        deadline, unsent, line = time.monotonic() + seconds, memoryview(request), b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while not line.endswith(b"\n"):
                if time.monotonic() > deadline or not selector.select(deadline - time.monotonic()):
                    raise TimeoutError
                # If it has hung up, reading will tell why.
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    unsent = unsent[self.write(unsent) :] if unsent else unsent
                if not unsent:
                    selector.modify(self._connection, selectors.EVENT_READ)
                try:
                    line += (data := self.read(_PIECE))
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                if not data or len(line) > _PIECE:
                    raise EOFError
        return line


def as_socket(attached: Any, cleanup: ExitStack) -> socket.socket:
    """What the SDK's `attach_socket` returns, as something that can be polled."""
    if response := getattr(attached, "_response", None):
        cleanup.callback(response.close)
    connection = attached._sock if isinstance(attached, socket.SocketIO) else attached  # type: ignore[attr-defined]
    if isinstance(connection, socket.socket):
        cleanup.callback(_hang_up, connection)
        return connection
    # Windows cannot poll a named pipe.
    ours, theirs = sockets.pair()
    connection.settimeout(None)
    cleanup.callback(connection.close)
    cleanup.enter_context(theirs)
    cleanup.callback(_hang_up, ours)
    for receive, send in (connection.recv, theirs.sendall), (theirs.recv, connection.sendall):
        threading.Thread(target=_pump, args=(receive, send, theirs), name="isolate-pipe", daemon=True).start()
    return ours


def _hang_up(connection: socket.socket) -> None:
    # Closing alone would not end it while a fork of the caller holds a copy.
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _pump(receive: Callable[[int], bytes], send: Callable[[bytes], object], relay: socket.socket) -> None:
    with contextlib.suppress(Exception):  # a named pipe fails with pywin32's own exceptions
        while data := receive(_PIECE):
            send(data)
    with contextlib.suppress(OSError):
        relay.shutdown(socket.SHUT_RDWR)
