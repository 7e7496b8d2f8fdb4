"""One HTTP connection, whose requests are operations. Each carries one request at a time."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar, cast

import httpx

from ...session.drivers.in_loop import run_async
from ...session.drivers.reactor import reactor
from ...session.drivers.steps import Notify, Op, offload, result_of
from ..protocol.streams import Body

T = TypeVar("T")

_READ_AHEAD = 1 << 20

_closing: set[Future[None]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_closing.clear)


def until_closed() -> Op[None]:
    """Wait for the reactor to close what it has been told to."""
    for closing in _closing.copy():
        yield from result_of(closing)


class Connection(Protocol):
    def send(self, request: httpx.Request) -> Op[httpx.Response]: ...

    def content(self, body: Body) -> Any:
        """The body, as this kind of connection sends it."""

    def read(self) -> Op[bytes]:
        """More of the response. At its end this is empty, and the connection can take another request."""

    def close(self) -> None:
        """Any thread may call this, the garbage collector's too."""


class BlockingConnection:
    """It works in the caller's thread, where Ctrl-C can cut it short."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._transport = httpx.HTTPTransport(**options)
        self._pieces: Iterator[bytes] = iter(())

    def content(self, body: Body) -> Body:
        return body

    def send(self, request: httpx.Request) -> Op[httpx.Response]:
        response: httpx.Response = yield Notify(self._transport.handle_request, request)
        self._stream = cast(httpx.SyncByteStream, response.stream)
        self._pieces = iter(self._stream)
        return response

    def read(self) -> Op[bytes]:
        data: bytes | None = yield Notify(self._next, None)
        if data is None:
            self._stream.close()
        return data or b""

    def _next(self, _: None) -> bytes | None:
        return next(filter(None, self._pieces), None)

    def close(self) -> None:
        self._transport.close()


class AsyncConnection:
    """It works on the reactor, so it belongs to none of the caller's event loops, and outlasts them."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._transport = httpx.AsyncHTTPTransport(**options)
        self._loop, self._pid = reactor(), os.getpid()
        self._pieces: AsyncIterator[bytes] | None = None
        self._ahead = b""
        self._busy = asyncio.Lock()

    def content(self, body: Body) -> bytes | AsyncIterator[bytes]:
        async def pieces(source: Iterator[bytes]) -> AsyncIterator[bytes]:
            while piece := await run_async(offload(lambda: next(source, b""))):
                yield piece

        return body if isinstance(body, bytes) else pieces(body)

    def send(self, request: httpx.Request) -> Op[httpx.Response]:
        return self._do(self._send(request))

    def read(self) -> Op[bytes]:
        data, self._ahead = self._ahead, b""
        return data if data or not self._pieces else (yield from self._do(self._next()))

    def close(self) -> None:
        async def close() -> None:
            async with self._busy:  # a cancelled request may still be connecting
                await self._transport.aclose()

        if self._pid == os.getpid():  # in a fork, nothing runs that loop
            closing = asyncio.run_coroutine_threadsafe(close(), self._loop)
            _closing.add(closing)
            closing.add_done_callback(_closing.discard)

    async def _send(self, request: httpx.Request) -> httpx.Response:
        async with self._busy:
            response = await self._transport.handle_async_request(request)
        self._stream = cast(httpx.AsyncByteStream, response.stream)
        self._pieces = aiter(self._stream)
        # Most replies are short, and then cross between the threads only once.
        if int(response.headers.get("content-length", _READ_AHEAD)) < _READ_AHEAD:
            while piece := await self._next():
                self._ahead += piece
        return response

    async def _next(self) -> bytes:
        assert self._pieces
        async with self._busy:
            with contextlib.suppress(StopAsyncIteration):
                while not (piece := await anext(self._pieces)):
                    pass
                return piece
            self._pieces = None
            await self._stream.aclose()
            return b""

    def _do(self, work: Coroutine[Any, Any, T]) -> Op[T]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return (yield from result_of(future))
        finally:
            future.cancel()
