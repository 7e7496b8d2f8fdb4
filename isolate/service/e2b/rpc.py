"""The Connect protocol, in its JSON form: one message in, and one or a stream of them out."""

from __future__ import annotations

import struct
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from ..core.refusal import Refusal
from .access import admitted, by_token, user_in
from .exchange import MOST_SETTINGS, Exchange, Handler, encoded, explained, failure, reply
from .fields import Fields, unsupported
from .sandboxes import Access

_STREAM = "application/connect+json"
_HEAD = struct.Struct(">BI")
_END = 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    409: "failed_precondition",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}


def envelope(message: object, flags: int = 0) -> bytes:
    return _HEAD.pack(flags, len(data := encoded(message))) + data


def only_message(body: bytes) -> Fields:
    if len(body) < _HEAD.size or _HEAD.unpack_from(body) != (0, len(body) - _HEAD.size):
        raise Refusal(400, "Expected one uncompressed message, after its flag and its length.")
    return Fields.parse(body[_HEAD.size :])


def _code(status: int) -> str:
    return _CODES.get(status, "internal")


def _check_type(exchange: Exchange, wanted: str) -> None:
    is_plain = exchange.headers.get("content-encoding", "identity") == "identity"
    if exchange.headers.get("content-type", "").partition(";")[0] != wanted or not is_plain:
        raise unsupported("Protobuf's binary form, or compression,", f"Send {wanted}.")


def unary(method: Callable[[Access, Fields], Awaitable[object]], most: int = MOST_SETTINGS) -> Handler:
    async def handle(exchange: Exchange) -> Response:
        try:
            async with admitted(exchange, by_token(exchange), user_in(exchange.headers)) as access:
                _check_type(exchange, "application/json")
                return reply(await method(access, await exchange.fields(most)))
        except ClientDisconnect:
            raise
        except FileExistsError as error:
            return failure(error, lambda _: "already_exists")
        except Exception as error:
            return failure(error, _code)

    return handle


class Stream:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        text = exchange.headers.get("connect-timeout-ms", "0")
        if not (text.isascii() and text.isdecimal() and len(text) <= 10):
            raise Refusal(400, "Connect-Timeout-Ms: expected up to ten digits.")
        self.timeout = int(text) / 1000 or None

    async def send(self, message: object) -> None:
        await self._exchange.begin(_STREAM)
        await self._exchange.send(envelope(message))


def streaming(
    method: Callable[[Access, Fields, Stream], Coroutine[Any, Any, None]], keepalive: object
) -> Handler:
    async def handle(exchange: Exchange) -> Response | None:
        ending: dict[str, object] = {}
        try:
            async with admitted(exchange, by_token(exchange), user_in(exchange.headers)) as access:
                _check_type(exchange, _STREAM)
                message, stream = only_message(await exchange.body()), Stream(exchange)
                await exchange.while_connected(method(access, message, stream), envelope(keepalive))
        except ClientDisconnect:
            raise
        except Exception as error:
            status, text = explained(error)
            if status in (401, 408, 413, 502) and not exchange.has_begun:
                return failure(error, _code)
            ending["error"] = {"code": _code(status), "message": text}
        await exchange.begin(_STREAM)
        await exchange.send(envelope(ending, _END), is_last=True)
        return None

    return handle
