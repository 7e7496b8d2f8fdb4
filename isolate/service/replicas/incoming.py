"""A client's request that has yet to find its replica."""

from __future__ import annotations

import asyncio
import contextlib

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from ..core.refusal import Refusal

# So much of a body is kept, for a second replica if the first would not take the request.
MOST_KEPT = 2**20
# What a piece costs besides its bytes, or a body sent a byte at a time would take far more.
_OF_A_PIECE = 256


class Incoming:
    """`hops` is how many replicas have passed it on."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, hops: int) -> None:
        self.scope, self.send, self.hops = scope, send, hops
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.method: str = scope.get("method", "GET")
        self.is_preview = self.is_answered_here = False
        self._receive = receive
        self._kept: list[Message] = []
        self._next = self._size = 0

    @property
    def is_short(self) -> bool:
        length = int(self.headers.get(b"content-length", 0))
        return length <= MOST_KEPT // 2 and b"transfer-encoding" not in self.headers

    async def receive(self) -> Message:
        if self._next < len(self._kept):
            self._next += 1
            return self._kept[self._next - 1]
        message = await self._receive()
        self._size += len(message.get("body", b"")) + _OF_A_PIECE
        if self.can_rewind and message["type"] == "http.request":
            self._kept.append(message)
            self._next += 1
        return message

    @property
    def can_rewind(self) -> bool:
        return self._size <= MOST_KEPT

    def rewind(self) -> None:
        if not self.can_rewind:
            raise Refusal(413, f"The request's body is over {MOST_KEPT} bytes. Nothing was done.")
        self._next = 0

    async def piece(self) -> tuple[bytes, bool]:
        """More of the body, and whether that is the last."""
        message = await self.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message.get("body", b""), not message.get("more_body")

    async def wait(self, seconds: float) -> None:
        """It raises if the client leaves, whose request must not run later: it may have sent it again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.scope["type"] == "http" and (self.is_short or self._size < MOST_KEPT // 4):
                    await self.piece()
                await asyncio.Event().wait()
        self.rewind()
