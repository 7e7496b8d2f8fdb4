"""Passing a request on to another replica, and its answer back, each as it comes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Send
from yarl import URL

from ...network.streams import race
from ..core.refusal import Refusal
from ..e2b.previews import sendable
from .incoming import Incoming
from .peers import HOPS, Away, Cut, Peers

# In an answer: the replica has done nothing, and the request should be routed anew.
NOT_TAKEN = "isolate-replica-not-taken"

_OF_ONE_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade", b"expect"),
    HOPS.encode(),
}
_MOST_HOPS = 4
# Most calls are over before this, and are spared the cost of a task that watches the client.
_SECONDS_UNWATCHED = 0.02
_LARGEST_MESSAGE = 16 * 2**20


def headers_for(request: Incoming) -> list[tuple[str, str]]:
    """The client's token and Host go along, so the other replica checks all that this one would."""
    kept = (pair for pair in request.scope["headers"] if pair[0] not in _OF_ONE_HOP)
    passed = [(name.decode(), value.decode(errors="replace")) for name, value in kept]
    return [*passed, (HOPS, str(request.hops + 1))]


async def forward(peers: Peers, ordinal: int, request: Incoming, send: Send) -> None:
    """This raises `Away` only if the request has not run."""
    if request.hops >= _MOST_HOPS:
        raise Away
    scope = request.scope
    url = peers.url(ordinal, scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1"))
    if scope["type"] == "websocket":
        return await _WebSocket(request).relay(peers.session, url)
    return await _Http(request, send).relay(peers.session, url)


class _Http:
    def __init__(self, request: Incoming, send: Send) -> None:
        self._request, self._send = request, send
        self._has_begun = False
        self._failure: Exception | None = None
        self._watching: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def relay(self, session: aiohttp.ClientSession, url: URL) -> None:
        request = self._request
        try:
            async with asyncio.timeout(None) as self._until_client_leaves:
                pieces = self._pieces()
                body = b"".join([piece async for piece in pieces]) or None if request.is_short else pieces
                headers = headers_for(request)
                async with session.request(
                    request.method, url, headers=headers, data=body, allow_redirects=False
                ) as response:
                    await self._answer(response)
        except (Cut, aiohttp.ClientError, TimeoutError):
            # Once an answer has begun, to leave it unfinished is the only way to say so.
            if not self._has_begun:
                raise self._failure or Cut() from None
        finally:
            if self._watching:
                self._watching.cancel()

    async def _pieces(self) -> AsyncIterator[bytes]:
        is_last = False
        while not is_last:
            try:
                piece, is_last = await self._request.piece()
            except (ClientDisconnect, Refusal) as error:
                self._failure = error
                raise
            if is_last:
                self._watching = asyncio.get_running_loop().call_later(_SECONDS_UNWATCHED, self._begin_watch)
            yield piece

    def _begin_watch(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """To close the other connection is what ends the call, or the unnamed sandbox."""
        await self._request.receive()
        self._failure = ClientDisconnect()
        self._until_client_leaves.reschedule(0)

    async def _answer(self, response: aiohttp.ClientResponse) -> None:
        # A preview's headers are the guest's own.
        if NOT_TAKEN in response.headers and not self._request.is_preview:
            raise Away
        pairs = ((name.lower(), value) for name, value in response.raw_headers)
        headers = [pair for pair in pairs if pair[0] not in _OF_ONE_HOP or pair == (b"connection", b"close")]
        self._has_begun = True
        await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
        is_last = False
        while not is_last:
            piece = await response.content.readany()
            is_last = response.content.at_eof()
            await self._send({"type": "http.response.body", "body": piece, "more_body": not is_last})


class _WebSocket:
    def __init__(self, request: Incoming) -> None:
        self._request = request

    async def relay(self, session: aiohttp.ClientSession, url: URL) -> None:
        request = self._request
        try:
            self._other = await session.ws_connect(
                url,
                headers=[pair for pair in headers_for(request) if not pair[0].startswith("sec-websocket-")],
                protocols=request.scope["subprotocols"],
                max_msg_size=_LARGEST_MESSAGE + 1,
            )
        except aiohttp.WSServerHandshakeError as error:
            raise Refusal(error.status, "The replica that holds the sandbox refused the WebSocket.") from None
        async with self._other:
            await request.send({"type": "websocket.accept", "subprotocol": self._other.protocol})
            with contextlib.suppress(OSError):  # either end has left
                await race(self._inwards(), self._outwards())

    async def _inwards(self) -> None:
        while (message := await self._request.receive())["type"] != "websocket.disconnect":
            if message.get("text") is not None:
                await self._other.send_str(message["text"])
            elif message["type"] == "websocket.receive":
                await self._other.send_bytes(message["bytes"])
        await self._other.close(code=sendable(message.get("code")))

    async def _outwards(self) -> None:
        kinds = {aiohttp.WSMsgType.TEXT: "text", aiohttp.WSMsgType.BINARY: "bytes"}
        while (message := await self._other.receive()).type in kinds:
            await self._request.send({"type": "websocket.send", kinds[message.type]: message.data})
        if message.type == aiohttp.WSMsgType.CLOSING:  # the other direction is closing it
            await asyncio.Event().wait()
        with contextlib.suppress(RuntimeError):  # the client closed first
            ending = {"code": sendable(self._other.close_code), "reason": message.extra or ""}
            await self._request.send({"type": "websocket.close", **ending})
