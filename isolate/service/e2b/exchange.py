"""One request and its answer, with errors in the shapes that E2B's SDKs read."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from datetime import UTC, datetime
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...network.streams import race
from ..core import decisions
from ..core.callers import Caller
from ..core.refusal import Refusal
from ..core.service import Service
from ..server.auth import caller_of
from ..server.bodies import MOST_BODY, read_body
from ..server.errors import status_of
from .fields import Fields

Handler = Callable[["Exchange"], Awaitable[Response | None]]

# Bytes of JSON. Settings are kept in memory, and any JSON swells as it is read.
MOST_SETTINGS, MOST_CONTENT = 2**20, 8 * 2**20
_SECONDS_BETWEEN_KEEPALIVES = 25
_USUAL_PAGE = 100


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service, self.request = service, Request(scope, receive)
        self.query, self.headers = self.request.query_params, self.request.headers
        self.path: Mapping[str, str] = self.request.path_params
        self.has_begun = False
        self._send = send

    @property
    def caller(self) -> Caller:
        return caller_of(self.request)

    async def body(self, most: int = MOST_SETTINGS) -> bytes:
        return await read_body(self.request, min(most, self.request.scope[MOST_BODY]))

    async def fields(self, most: int = MOST_SETTINGS) -> Fields:
        return Fields.parse(await self.body(most))

    def number(self, name: str, default: int) -> int:
        text = self.query.get(name, str(default))
        if not (text.isascii() and text.isdecimal() and len(text) < 20):
            raise Refusal(400, f"{name}: expected a whole number.")
        return int(text)

    def page(self, items: list[tuple[float, Any]], *, newest_first: bool = True) -> Response:
        """`items` have their times. The token is a time, so a page is right even if others have gone."""
        sign = -1 if newest_first else 1
        after = sign * self.number("nextToken", 2**63 if newest_first else 0)
        keyed = sorted(((sign * round(when * 1e6), item) for when, item in items), key=lambda pair: pair[0])
        left, limit = [pair for pair in keyed if pair[0] > after], self.number("limit", 0) or _USUAL_PAGE
        more = {"x-next-token": str(abs(left[limit - 1][0]))} if len(left) > limit else {}
        return reply([item for _, item in left[:limit]], headers=more)

    async def begin(self, content_type: str, headers: Mapping[str, str] = {}) -> None:
        """Once only. From here on, an error can only cut the connection."""
        if not self.has_begun:
            self.has_begun = True
            pairs = {"content-type": content_type, **headers}.items()
            raw = [(name.encode(), value.encode()) for name, value in pairs]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def send(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def while_connected(self, work: Coroutine[Any, Any, None], keepalive: bytes = b"") -> None:
        """After the body has been read. The work is cancelled if the client leaves."""

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_KEEPALIVES)
                if self.has_begun and keepalive:
                    await self.send(keepalive)

        if not (await race(work, until_disconnected(self.request.receive), keep_alive()))[0]:
            raise ClientDisconnect


class Endpoint:
    """An ASGI application. A handler that returns nothing has answered by itself."""

    def __init__(self, service: Service, handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, scope, receive, send)
        with contextlib.suppress(ClientDisconnect):
            try:
                response = await self._handler(exchange)
            except ClientDisconnect:
                raise
            except Exception as error:
                response = failure(error)
                # The SDKs take a cut connection as the sign to ask whether the sandbox is gone.
                if exchange.has_begun:
                    return
            if response:
                await response(scope, receive, send)


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(value), status, headers, "application/json")


def no_content() -> Response:
    return Response(status_code=204)


def explained(error: Exception) -> tuple[int, str]:
    if (status := status_of(error)) == 500:
        decisions.logger.log(logging.ERROR, "A request failed.", exc_info=error)
        return status, "The service failed. Its log has the cause; please report it."
    return status, str(error)


def failure(error: Exception, code: Callable[[int], object] = int) -> Response:
    status, message = explained(error)
    # Or the rest of the body would be read, however long.
    headers = {"Connection": "close"} if status in (401, 408, 413) else {}
    return reply({"code": code(status), "message": message}, status, headers)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
