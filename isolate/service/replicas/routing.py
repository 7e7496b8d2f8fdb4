"""Which replica answers a request. It checks the token and all else, just as if it had been asked first."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Mapping
from typing import NoReturn

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import SandboxError, SandboxNotFoundError
from ..core import requests
from ..core.callers import Caller
from ..core.refusal import Refusal
from ..core.service import Service
from ..e2b import access
from ..e2b.exchange import failure
from ..protocol.operations import ROOT
from ..server import auth
from ..server.bodies import read_body
from . import forwarding, listing
from .control_plane import ApiUnavailable
from .finding import Finder, Lost
from .incoming import MOST_KEPT, Incoming
from .peers import HOPS, Away
from .placement import Placement
from .replica import Replica

FROM_REPLICA = "isolate.from_replica"

# A restart of a pod usually fits in this, and so does the time for which clients wait.
_SECONDS_FOR_A_REPLICA = 45
_SECONDS_BETWEEN_TRIES = 0.5
_OF_A_SANDBOX = re.compile(r"(?:/v[12])?/sandboxes/([^/]+)(?:/(.*))?", re.DOTALL)
_CREATION = (ROOT, "/sandboxes", "/v2/sandboxes")
_OF_TEMPLATES = re.compile(r"(?:/v[23])?/templates(?:/|$)")
# E2B's templates are images in one replica's cache. This replica is the last to be scaled away.
_KEEPER_OF_TEMPLATES = 0


class Router:
    def __init__(
        self, replica: Replica, service: Service, callers: Mapping[bytes, Caller], inner: ASGIApp
    ) -> None:
        self._replica, self._service, self._callers, self._inner = replica, service, callers, inner
        self._pods, self._peers, self._leases = replica.pods, replica.peers, replica.leases
        self._finder = Finder(replica, service)
        self._placement = Placement(replica.pods, replica.peers, replica.answers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Incoming(scope, receive, send, 0)
        if scope.get(FROM_REPLICA):
            if HOPS.encode() not in request.headers:
                return await self._replica.own_routes(scope, receive, send)
            request.hops = int(request.headers[HOPS.encode()])
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] != HOPS.encode()]
        try:
            return await self._route_patiently(request)
        except SandboxError as error:
            if request.is_answered_here or (scope["path"].startswith("/v1/") and not request.is_preview):
                raise
            return await failure(error)(scope, receive, send)

    async def _route_patiently(self, request: Incoming) -> None:
        """Only the first replica waits."""
        deadline = time.monotonic() + _SECONDS_FOR_A_REPLICA
        while True:
            try:
                return await self._route(request)
            except Away:
                if request.hops and not request.is_preview:
                    refusal = Response(status_code=503, headers={forwarding.NOT_TAKEN: "1"})
                    return await refusal(request.scope, request.receive, request.send)
            if not (self._service.accepting and request.can_rewind and time.monotonic() < deadline):
                raise Refusal(
                    503,
                    "The replica that has the sandbox is stopping or does not answer, and nothing was done. "
                    "Try again: Kubernetes restarts it, and then it has it, or says that it was lost.",
                )
            await request.wait(_SECONDS_BETWEEN_TRIES)

    async def _route(self, request: Incoming) -> None:
        path, headers = request.scope["path"], request.headers
        port, id = access.named_in(headers.get(b"host", b"").decode("latin-1")) or (None, "")
        request.is_preview = port is not None and port not in access.OWN_PORTS
        if request.is_preview:
            return await self._to_sandbox(request, None, id)
        if path == "/files" and "signature" in QueryParams(request.scope["query_string"]):
            return await self._pass(request, None, await self._finder.signer(request))
        caller = auth.identify(headers, self._callers)
        owner = caller.name if caller else None
        if request.scope["type"] == "http" and _OF_TEMPLATES.match(path):  # an upload has only its URL
            return await self._pass(request, owner, await self._keeper_of_template(request, owner))
        if request.scope["type"] == "http" and owner:
            if found := _OF_A_SANDBOX.fullmatch(path):
                if request.method == "PUT" and path == f"{ROOT}/{found[1]}":
                    return await self._to_name(request, owner, found[1])
                return await self._to_sandbox(request, owner, found[1], operation=found[2] or "")
            if request.method == "POST" and path in _CREATION:
                return await self._create(request, owner)
            if request.method == "GET" and path in listing.PATHS and not request.hops:
                with request.scope["app"].share_of(owner):
                    response = await listing.merged(self._service, self._pods, self._peers, request)
                return await response(request.scope, request.receive, request.send)
        if id := headers.get(b"e2b-sandbox-id", id.encode()).decode("latin-1"):
            return await self._to_sandbox(request, None, id)
        return await self._pass(request, owner, self._pods.me)

    async def _pass(
        self, request: Incoming, owner: str | None, ordinal: int, send: Send | None = None
    ) -> None:
        request.is_answered_here = ordinal == self._pods.me
        if request.is_answered_here:
            return await self._inner(request.scope, request.receive, send or request.send)
        with request.scope["app"].share_of(owner):
            return await forwarding.forward(self._peers, ordinal, request, send or request.send)

    async def _to_sandbox(self, request: Incoming, owner: str | None, key: str, operation: str = "") -> None:
        if entry := self._replica.answers.entry(owner, key):
            # Calls in progress may still finish, and need their input.
            if not self._service.accepting and not entry.held and not operation.startswith("call."):
                raise Away
            return await self._pass(request, owner, self._pods.me)
        try:
            holder = await self._finder.holder(owner, key, is_passed_on=request.hops > 0)
        except Lost as lost:
            _report(owner, key, str(lost))
        try:
            return await self._pass(request, owner, holder)
        except Away:
            self._finder.forget(key)
            raise

    async def _to_name(self, request: Incoming, owner: str, name: str) -> None:
        key = self._leases.key(owner, requests.name_of(name) or "")
        if request.hops or self._leases.is_in_use(key):
            return await self._claim(request, owner, key, request.send)
        try:
            holder = await self._leases.holder(key)
        except ApiUnavailable:
            holder, _ = await self._peers.search("has_sandbox", owner=owner, key=name)
            if holder is None:
                raise
        if holder is not None and await self._pods.seems_removed(holder):
            holder = None
        return await self._place(request, owner, key, holder)

    async def _claim(self, request: Incoming, owner: str, key: str, send: Send) -> None:
        """Before the body is read, so that the loser of a race can still pass the request on."""
        if not self._service.accepting:
            raise Away
        if (holder := await self._leases.take(key)) != self._pods.me:
            return await self._pass(request, owner, holder, send)
        try:
            return await self._pass(request, owner, holder, send)
        finally:
            await self._leases.drop(key)

    async def _create(self, request: Incoming, owner: str) -> None:
        if request.hops:
            if not self._service.accepting:
                raise Away
            return await self._pass(request, owner, self._pods.me)
        template = None if request.scope["path"] == ROOT else await _template_in(request)
        if template is None or template in self._service.policies:
            return await self._place(request, owner, None, None)
        keeper = await self._finder.keeper_of_snapshot(owner, template)
        return await self._pass(request, owner, _KEEPER_OF_TEMPLATES if keeper is None else keeper)

    async def _keeper_of_template(self, request: Incoming, owner: str | None) -> int:
        keeper = None
        if owner and request.method == "DELETE":  # which is also how a snapshot is deleted
            keeper = await self._finder.keeper_of_snapshot(owner, request.scope["path"].rpartition("/")[2])
        return _KEEPER_OF_TEMPLATES if keeper is None else keeper

    async def _place(self, request: Incoming, owner: str, key: str | None, holder: int | None) -> None:
        """A 503 to a request for a new sandbox means that nothing was made, so the next replica is tried."""
        refusal: list[Message] = []
        raised: Refusal | None = None

        async def is_made_by(ordinal: int) -> bool:
            nonlocal refusal, raised
            kept: list[Message] = []

            async def unless_refused(message: Message) -> None:
                if kept or (message.get("status") == 503 and request.can_rewind):
                    return kept.append(message)
                return await request.send(message)

            try:
                if key and ordinal == self._pods.me:
                    await self._claim(request, owner, key, unless_refused)
                else:
                    await self._pass(request, owner, ordinal, unless_refused)
            except Refusal as error:
                if error.status != 503 or isinstance(error, ApiUnavailable) or not request.can_rewind:
                    raise
                raised = error
                return False
            refusal = kept or refusal
            return not kept

        if holder is not None and await is_made_by(holder):
            return
        async with contextlib.aclosing(self._placement.candidates()) as candidates:
            async for ordinal in candidates:
                request.rewind()
                if await is_made_by(ordinal):
                    return
        if not refusal:
            raise raised or Away
        for message in refusal:
            await request.send(message)


def _report(owner: str | None, key: str, cause: str) -> NoReturn:
    if owner is None:
        raise access.gone(key, f"{cause[0].upper()}{cause[1:]}.")
    raise SandboxNotFoundError(f"The sandbox {key[:200]!r} is gone: {cause}. Make a new one.")


async def _template_in(request: Incoming) -> str | None:
    body = await read_body(Request(request.scope, request.receive), MOST_KEPT)
    request.rewind()
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):  # the route says what is wrong
        return template if isinstance(template := json.loads(body)["templateID"], str) else None
    return None
