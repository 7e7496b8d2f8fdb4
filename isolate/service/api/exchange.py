"""One request and its reply, over ASGI.

A reply that is ready at once is plain JSON, with the status that fits. One that has something to say before
its result, or takes long, becomes a stream of parts.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...shared import Violation
from ..core.refusal import Refusal
from ..protocol import streams, values
from ..protocol.operations import HEARTBEAT_SECONDS
from ..server.bodies import MOST_BODY

# Most calls are over before this, and are spared the cost of a task that watches the connection.
_SECONDS_UNWATCHED = 0.02
# Parsed, each item takes some hundred bytes, however short its text.
_MOST_ITEMS = 2_000_000
_LONGEST_SETTINGS = 1 << 20
_STREAM_HEADERS = [(b"content-type", streams.STREAM), (b"x-accel-buffering", b"no")]


class Exchange:
    """If the client leaves, the task that made this is cancelled."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.most_body: int = scope[MOST_BODY]
        self.has_started = self.is_stopped = False
        self.wants_heartbeats = True
        self._receive, self._send = receive, send
        self._unread, self._is_read = b"", False
        self._sending = asyncio.Lock()
        self._task = asyncio.current_task()
        self._watching: asyncio.TimerHandle | asyncio.Task[None] | None = None

    @property
    def has_content(self) -> bool:
        return self.headers.get(b"content-type") == streams.STREAM

    async def arguments(self, *, with_data: bool = False) -> dict[str, Any]:
        """The whole body, or its first line if content follows.

        Settings take far longer to check than data does, and all other clients wait meanwhile.
        """
        text, is_stream = bytearray(), self.has_content
        most = self.most_body if with_data else min(self.most_body, _LONGEST_SETTINGS)
        decode = values.decode_data if with_data else values.decode_arguments
        if not is_stream:
            self._check_size(int(self.headers.get(b"content-length", 0)), most)
        while piece := await self.read():
            if is_stream and b"\n" in piece:
                line, _, self._unread = piece.partition(b"\n")
                text += line
                break
            text += piece
            self._check_size(len(text), most)
        if len(text) > _MOST_ITEMS and sum(map(text.count, b",[{")) > _MOST_ITEMS:
            raise Refusal(413, f"The arguments have over {_MOST_ITEMS} items. Upload large data as a file.")
        try:
            return decode(bytes(text)) if text else {}
        except Violation as violation:
            raise Refusal(
                400, f"Cannot read the arguments: {violation}. /openapi.json has their form."
            ) from None

    async def read(self) -> bytes:
        """The next piece of the body. It is empty at the end."""
        piece, self._unread = self._unread, b""
        while not piece and not self._is_read:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            piece, self._is_read = message.get("body", b""), not message.get("more_body")
            if self._is_read:
                self._watching = asyncio.get_running_loop().call_later(_SECONDS_UNWATCHED, self._begin_watch)
        return piece

    async def read_all(self, most: int | None = None) -> bytes:
        content = bytearray()
        while piece := await self.read():
            content += piece
            self._check_size(len(content), most or self.most_body)
        return bytes(content)

    @staticmethod
    def _check_size(size: int, most: int) -> None:
        if size > most:
            raise Refusal(413, f"The request's body is over {most} bytes. Upload large data as a file.")

    async def tell(self, part: dict[str, Any]) -> None:
        await self._send_part(values.encode(part) + b"\n")

    async def send_content(self, data: bytes) -> None:
        await self._send_part(streams.content(data))

    async def finish(self, status: int, part: dict[str, Any]) -> None:
        self.close()
        body = values.encode(part) + b"\n"
        if not self.has_started:
            headers = [(b"content-type", streams.JSON), (b"content-length", b"%d" % len(body))]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    def stop(self) -> None:
        if self._task and not self.is_stopped:
            self.is_stopped = True
            self._task.cancel()

    def close(self) -> None:
        self._task = None
        if self._watching:
            self._watching.cancel()

    async def _send_part(self, data: bytes) -> None:
        async with self._sending:
            if not self.has_started:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self.has_started = True
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        await asyncio.sleep(0)  # a send to a client that has left returns at once, and lets nothing else run

    def _begin_watch(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """Heartbeats keep a proxy from closing the connection, and tell the client that we are alive."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS if self.wants_heartbeats else None):
                    await self._receive()
                return self.stop()
            await self._send_part(b"\n")
