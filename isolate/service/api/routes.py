"""The ASGI application for /v1/sandboxes. A sandbox's id or name is always the path's third part."""

from __future__ import annotations

import asyncio
import logging

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...errors import SandboxError, suggest
from ...host import caller
from ..core import decisions
from ..core.refusal import Refusal
from ..core.service import Service
from ..protocol import failures
from ..protocol.operations import CALL_HEADER, ROOT, WITH_DATA
from ..server.auth import caller_of
from ..server.errors import status_of
from . import files, forwards, lifecycle, methods, processes  # noqa: F401  # they fill OPERATIONS
from .calls import OPERATIONS, Call, Calls, Operation
from .exchange import Exchange

__all__ = ["OPERATIONS", "Routes"]

_LONGEST_CALL_ID = 64


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._calls = Calls()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        exchange = Exchange(scope, receive, send)
        call = Call(self._service, self._calls, caller_of(scope), exchange)
        collecting = caller.collected.set(call.warnings)
        try:
            status, last = 200, {"result": await self._carry_out(scope, call)}
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not exchange.is_stopped or (task and task.uncancel()):
                raise
            status, last = 499, {"error": failures.describe(SandboxError("The call was cancelled."))}
        except ClientDisconnect:
            return None
        except Exception as error:
            status = status_of(error)
            if not exchange.has_started and (status == 500 or isinstance(error, Refusal)):
                raise  # the application logs these
            last = {"error": failures.describe(_hidden(error) if status == 500 else error)}
        finally:
            caller.collected.reset(collecting)
            exchange.close()
            call.ended.set()
        if hasattr(call, "entry") and not lifecycle.is_alive(call.entry):
            last["alive"] = False
        elif hasattr(call, "entry") and call.entry.has_moved:
            last["workdir"] = call.entry.workdir
        return await exchange.finish(status, call.with_warnings(last))

    async def _carry_out(self, scope: Scope, call: Call) -> object:
        operation, name = _route(scope["method"], scope["path"])
        if name is not None and operation is not lifecycle.CREATE_NAMED:
            call.entry = await self._service.find(call.caller, name)
        call_id = call.exchange.headers.get(CALL_HEADER, b"").decode("latin-1")
        if len(call_id) > _LONGEST_CALL_ID:
            raise Refusal(400, f"Keep the header {CALL_HEADER.decode()} to {_LONGEST_CALL_ID} characters.")
        key = (call.entry.id, call_id) if call_id and hasattr(call, "entry") else None
        if key:
            self._calls.begin(call_id, call)
        try:
            arguments = await call.exchange.arguments(with_data=operation.name in WITH_DATA)
            operation.check(arguments)
            if operation is lifecycle.CREATE_NAMED:
                return await lifecycle.create(call, name, **arguments)
            return await operation.handler(call, **arguments)
        finally:
            if key:
                del self._calls.running[key]


def _route(method: str, path: str) -> tuple[Operation, str | None]:
    """The operation, and the sandbox that the path names."""
    parts = path.removeprefix(ROOT).split("/")
    if not path.startswith(ROOT) or parts[0] or len(parts) > 3:
        raise Refusal(404, "There is no such route. /openapi.json lists this service's.")
    if len(parts) == 3 and parts[2] not in OPERATIONS:
        raise Refusal(
            404, f"This service has no operation {parts[2][:100]!r}. {suggest(parts[2][:100], OPERATIONS)}"
        )
    allowed = {"POST": OPERATIONS[parts[2]]} if len(parts) == 3 else lifecycle.ROUTES[len(parts) - 1]
    if method not in allowed:
        raise Refusal(405, f"This route takes {' or '.join(allowed)}.")
    return allowed[method], parts[1] if len(parts) > 1 else None


def _hidden(error: Exception) -> SandboxError:
    decisions.logger.log(logging.ERROR, "A request failed.", exc_info=error)
    return SandboxError("The service failed. Its log has the cause; please report it.")
