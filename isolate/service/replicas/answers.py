"""What one replica tells another about itself."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ...errors import SandboxNotFoundError
from ..core.callers import Caller
from ..core.entry import Entry
from ..core.service import Service
from ..e2b.access import is_same, signature
from ..e2b.sandboxes import KEY, notes_of
from ..server.bodies import read_json

# For a sandbox with no limit on memory, since JSON has no infinity.
_UNLIMITED = 2.0**80


class Answers:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[Route]:
        answers = (self.fullness, self.holding, self.has_sandbox, self.has_snapshot, self.has_signed)
        return [Route(f"/{each.__name__}", _endpoint(each), methods=["POST"]) for each in answers]

    def fullness(self) -> float | None:
        """How much is used of the ceiling that is nearest. None if it takes no sandbox at all."""
        if not self._service.accepting:
            return None
        ceilings, held = self._service.ceilings, self._service.holding()
        shares = (has / most for name, has in held._asdict().items() if (most := getattr(ceilings, name)))
        return min(float(max(shares, default=0)), _UNLIMITED)

    def holding(self, owner: str) -> list[float]:
        return [_UNLIMITED if amount == math.inf else amount for amount in self._service.holding(owner)]

    def entry(self, owner: str | None, key: str) -> Entry | None:
        """Without an owner, `key` is an id, and the route will ask for the sandbox's own token."""
        entry = self._service.by_id(key)
        if entry and owner in (None, entry.owner):
            return entry
        return self._service.by_name(owner, key) if owner else None

    def has_sandbox(self, owner: str | None, key: str) -> bool:
        return self.entry(owner, key) is not None

    def has_snapshot(self, owner: str, key: str) -> bool:
        try:
            return bool(self._service.snapshots.find(Caller(owner), key))
        except SandboxNotFoundError:
            return False

    def has_signed(self, query: str, operation: str) -> bool:
        given = QueryParams(query)
        signed = (
            given.get("path", ""),
            operation,
            given.get("username", ""),
            given.get("signature_expiration"),
        )
        tokens = (notes_of(entry)["token"] for entry in self._service.every() if KEY in entry.notes)
        wanted = given["signature"].replace(" ", "+")
        return any(is_same(wanted, signature(token, *signed)) for token in tokens)


def _endpoint(answer: Callable[..., object]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return JSONResponse(answer(**await read_json(request)))

    return endpoint
