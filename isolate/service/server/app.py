"""The ASGI application: the checks that every request meets, and then the route sets."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...host.caller import is_remote
from ..api import openapi
from ..api.routes import Routes
from ..core import decisions
from ..core.callers import Caller
from ..core.refusal import Refusal
from ..core.service import Service
from . import auth, bodies
from .config import Bounds
from .errors import response_for
from .metrics import Metrics

_REFUSALS = (401, 403, 408, 409, 413, 421, 429, 503)


class App:
    """
    Args:
        callers: By the digest of the token. A single `Caller` is whoever reaches the socket.
        hosts: As `refuse_browsers` takes them.
    """

    def __init__(
        self,
        service: Service,
        callers: Mapping[bytes, Caller] | Caller,
        *,
        hosts: Collection[str] | None,
        bounds: Bounds,
    ) -> None:
        self._service, self._callers, self._hosts, self._bounds = service, callers, hosts, bounds
        self.metrics = Metrics(service)
        self.last_request = time.monotonic()
        self._open: Counter[str | None] = Counter()
        # One token cannot take the connections that the others need.
        is_shared = not isinstance(callers, Caller) and len(callers) > 1
        self._most_open = max(1, bounds.connections // 2) if is_shared else bounds.connections
        # Everything under /v1/. It bypasses the router, whose cost would show in a short call.
        self.api = Routes(service)
        routes: list[BaseRoute] = [
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/metrics", self._metrics),
            *openapi.routes(service),
        ]
        self._outermost: ASGIApp = self._dispatch
        if not isinstance(callers, Caller):  # E2B's SDKs cannot reach a Unix socket
            from ..e2b import routes as e2b

            routes += e2b.routes(service)
            self._outermost = e2b.outermost(service, self._dispatch)
        self._router = Router(routes, redirect_slashes=False)

    def wrap(self, outer: Callable[[ASGIApp], ASGIApp]) -> None:
        """Put something ahead of all the checks and routes."""
        self._outermost = outer(self._outermost)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, cause = 0, None

        async def noting_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self.metrics.responses[status] += 1
            await send(message)

        scope["app"], scope[bodies.MOST_BODY] = self, self._bounds.body
        is_remote.set(not isinstance(self._callers, Caller))
        if scope["type"] == "http":
            receive = bodies.without_stalls(receive, self._bounds.stall)
        self.metrics.in_flight += 1
        try:
            await self._outermost(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status:
                raise
            cause = str(error) if isinstance(error, Refusal) else type(error).__name__
            await response_for(error)(scope, receive, noting_status)
        finally:
            self.metrics.in_flight -= 1
            self.last_request = time.monotonic()
            if status in _REFUSALS:
                _log_refusal(scope, status, cause)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, callers = dict(scope["headers"]), self._callers
        auth.refuse_browsers(headers, self._hosts)
        caller = callers if isinstance(callers, Caller) else auth.identify(headers, callers)
        scope[auth.CALLER] = caller
        with self.share_of(caller.name if caller else None):
            await self._route(scope, receive, send)

    @contextlib.contextmanager
    def share_of(self, owner: str | None) -> Iterator[None]:
        """Around a request. A route that takes a sandbox's own token calls this for the sandbox's owner."""
        if owner and self._open[owner] >= self._most_open:
            raise Refusal(429, f"Your token has {self._most_open} requests open. Let some of them end first.")
        self._open[owner] += 1
        try:
            yield
        finally:
            self._open[owner] -= 1

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith("/v1/"):
            auth.caller_of(scope)
            await self.api(scope, receive, send)
        else:
            await self._router(scope, receive, send)

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, request: Request) -> Response:
        if not self._service.accepting:
            raise Refusal(503, "The service is stopping.")
        return JSONResponse({"status": "ready"})

    async def _metrics(self, request: Request) -> Response:
        auth.caller_of(request)
        return self.metrics.response()


def _log_refusal(scope: Scope, status: int, cause: str | None) -> None:
    """The query is left out, since it may hold a signature."""
    caller, client = scope.get(auth.CALLER), scope.get("client")
    decisions.log(
        "refused",
        level=logging.WARNING,
        status=status,
        owner=caller and caller.name,
        peer=client[0] if client else None,
        method=scope.get("method"),
        path=scope["path"][:200],
        cause=cause,
    )
