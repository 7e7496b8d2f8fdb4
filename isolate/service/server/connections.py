"""Bounds on connections that uvicorn does not set: their number, and clients that stall outside a body."""

from __future__ import annotations

import asyncio
import json
import logging
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..core import decisions
from .config import Bounds

_LONGEST_HEAD = 64 * 1024
_SECONDS_FOR_A_HEAD = 10.0
# A peer that has vanished is noticed within about two minutes, even if nothing is being sent to it.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_USER_TIMEOUT": 120_000}


def keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def protocol_with(bounds: Bounds) -> type[asyncio.Protocol]:
    # Those with no request under way, oldest first.
    silent: dict[_Bounded, None] = {}
    return type("Bounded", (_Bounded,), {"bounds": bounds, "silent": silent})


class _Bounded(HttpToolsProtocol):
    bounds: Bounds
    silent: dict[_Bounded, None]
    _timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    # Bytes since the last request ended, while no new one's head is complete.
    _head: int | None = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        peer = transport.get_extra_info("socket")
        if peer.family != socket.AF_UNIX:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(peer)
        self.silent[self] = None
        self._expect_head()
        if len(self.connections) > self.bounds.connections:
            # The new one is last in line, so connections that say nothing cannot keep it out.
            next(iter(self.silent))._refuse(
                503,
                f"The service has {self.bounds.connections} connections, which is its most. Try again, or "
                "have requests.connections raised in its configuration.",
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self.silent.pop(self, None)
        for timer in (self._timer, self._write_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            self._head += len(data)
        super().data_received(data)
        if self._head and self._head > _LONGEST_HEAD:
            self._refuse(431, f"The request's headers are over {_LONGEST_HEAD} bytes. Send fewer.")
        elif self._head and not self._timer:
            self._expect_head()

    def on_headers_complete(self) -> None:
        self._head = None
        self.silent.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.cycle.response_complete or self.transport.is_closing():
            return
        self.silent[self] = None
        # The rest of a body that was answered early is read and dropped, but not for ever.
        if self._head is None and not self._timer:
            self._timer = self.loop.call_later(_SECONDS_FOR_A_HEAD, self._cut_unfinished_body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.bounds.stall, self._cut, "it read nothing")

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _expect_head(self) -> None:
        seconds = min(self.bounds.stall, _SECONDS_FOR_A_HEAD)
        message = f"No whole request came within {seconds:g} s. Connect again."
        self._timer = self.loop.call_later(seconds, self._refuse, 408, message)

    def _cut_unfinished_body(self) -> None:
        self._timer = None
        if self._head is None:
            self._cut("its body went on after the answer")

    def _cut(self, cause: str) -> None:
        decisions.log("cut", level=logging.WARNING, peer=self.client and self.client[0], cause=cause)
        self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        self.silent.pop(self, None)
        peer = self.client and self.client[0]
        decisions.log("refused", level=logging.WARNING, status=status, peer=peer, cause=message)
        body = json.dumps({"error": {"type": "SandboxError", "message": message}})
        head = f"HTTP/1.1 {status} Refused\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        # A client that is between requests would take this for the answer to its next.
        is_waiting = self.cycle is None or (self.cycle.response_complete and self._head)
        if is_waiting and not self.transport.is_closing():
            self.transport.write(f"{head}\r\nconnection: close\r\n\r\n{body}".encode())
        self.transport.close()
