"""Reading a request's body, within bounds on its size and on the time between its pieces."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from starlette.requests import Request
from starlette.types import Message, Receive

from ..core.refusal import Refusal

MOST_BODY = "isolate.most_body"


def without_stalls(receive: Receive, seconds: float) -> Receive:
    """Once the body is complete, `receive` waits for the client to leave, which may take any time."""
    is_complete = False

    async def bounded() -> Message:
        nonlocal is_complete
        if is_complete:
            return await receive()
        try:
            async with asyncio.timeout(seconds):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"The request's body stalled for {seconds:g} s. Send it again.") from None
        is_complete = not message.get("more_body")
        return message

    return bounded


async def read_body(request: Request, most: int | None = None) -> bytes:
    most = most or request.scope[MOST_BODY]
    too_large = Refusal(413, f"The request's body is over {most} bytes. Upload large data as a file.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise too_large
    return bytes(body)


async def read_json(request: Request, most: int | None = None) -> Any:
    """An empty body is an empty object."""
    try:
        return json.loads(await read_body(request, most) or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The request's body is not valid JSON: {error}.") from None
