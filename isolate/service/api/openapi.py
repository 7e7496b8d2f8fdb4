"""The OpenAPI document, made from the operations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from ..core.service import Service
from ..protocol import streams
from ..protocol.operations import CALL_HEADER, ROOT, is_callback
from . import lifecycle, schemas
from .calls import Operation
from .routes import OPERATIONS

_JSON, _STREAM = streams.JSON.decode(), streams.STREAM.decode()
_ABOUT = f"""What JSON lacks is an object with a tag: `$bytes` (base64), `$float` (nan, inf), `$int`
(hexadecimal), `$tuple`, `$dict` (pairs) or `$type`.

A reply is `{_JSON}`, or `{_STREAM}` if it has more to say than its result, or takes over 15 s.
Each part of that is a line: a JSON object, or nothing as a heartbeat, or a number, after which come so many
bytes of content. The last part has `result` or `error`. A request of that type is one line of arguments, and
then raw content. Closing the connection ends the call."""
_ERROR = {
    "type": "object",
    "properties": {"type": {"type": "string"}, "message": {"type": "string"}, "errno": {"type": "string"}},
    "required": ["type", "message"],
}
_SANDBOX = {"name": "sandbox", "in": "path", "required": True, "description": "Its id or name"}
_CALL = {
    "name": CALL_HEADER.decode(),
    "in": "header",
    "description": "A random id, for `call.input`, `call.answer` and `call.cancel`. A repeat gets 409",
}


def routes(service: Service) -> Sequence[BaseRoute]:
    async def serve(request: Request) -> Response:
        return JSONResponse(document())

    return [Route("/openapi.json", serve)]


@functools.cache
def document() -> dict[str, Any]:
    sandbox, call = ({**parameter, "schema": {"type": "string"}} for parameter in (_SANDBOX, _CALL))
    paths: dict[str, Any] = {ROOT: {}, f"{ROOT}/{{sandbox}}": {"parameters": [sandbox]}}
    for path, by_method in zip(paths.values(), lifecycle.ROUTES, strict=True):
        path |= {method.lower(): _operation(each) for method, each in by_method.items()}
    for name, each in sorted(OPERATIONS.items()):
        paths[f"{ROOT}/{{sandbox}}/{name}"] = {"parameters": [sandbox, call], "post": _operation(each)}
    for path, summary in (
        ("/healthz", "It runs"),
        ("/readyz", "It takes work"),
        ("/metrics", "For Prometheus"),
    ):
        paths[path] = {"get": {"summary": summary, "responses": {"200": {"description": summary}}}}
        if path != "/metrics":
            paths[path]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "isolate", "version": "1", "description": _ABOUT},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas.components() | {"Error": _ERROR},
        },
    }


def _operation(operation: Operation) -> dict[str, Any]:
    def reply(description: str, key: str, schema: schemas.Schema) -> dict[str, Any]:
        body = {"type": "object", "properties": {key: schema}, "required": [key]}
        return {"description": description, "content": {_JSON: {"schema": body}}}

    summary, _, more = operation.summary.partition("\n")
    success = reply("It was carried out.", "result", schemas.of(operation.returns))
    success["content"][_STREAM] = {}
    failure = reply("It failed, or was refused.", "error", {"$ref": "#/components/schemas/Error"})
    described: dict[str, Any] = {
        "operationId": operation.name,
        "summary": summary,
        "description": more.strip(),
    }
    if parameters := operation.parameters:
        callback = {"type": "boolean", "description": "Whether to send a part of this name for each piece"}
        arguments = {
            "type": "object",
            "properties": {
                name: callback if is_callback(name) else schemas.of(each.annotation)
                for name, each in parameters.items()
            },
            "required": [name for name, each in parameters.items() if each.default is each.empty],
            "additionalProperties": False,
        }
        content: dict[str, Any] = {_JSON: {"schema": arguments}} | (
            {_STREAM: {}} if operation.flows == "in" else {}
        )
        described["requestBody"] = {"content": content}
    return described | {"responses": {"200": success, "default": failure}}
