"""Lists that cover all replicas. One that does not answer is left out, with a warning that names it."""

from __future__ import annotations

import asyncio
import contextlib
import json
from datetime import datetime
from typing import Any, NamedTuple

import aiohttp
from starlette.datastructures import URL
from starlette.responses import Response

from ..core.service import Service
from ..e2b.exchange import Exchange
from ..protocol.operations import ROOT
from .forwarding import headers_for
from .incoming import Incoming
from .peers import Away, Cut, Peers
from .pods import Pods

PATHS = (ROOT, "/v2/sandboxes", "/snapshots")
_SECONDS_FOR_A_LIST = 10
_ALL = 10**9
_USUAL_PAGE = 100


class _Answer(NamedTuple):
    status: int
    body: bytes


async def merged(service: Service, pods: Pods, peers: Peers, request: Incoming) -> Response:
    path, exchange = request.scope["path"], Exchange(service, request.scope, request.receive, request.send)
    url = URL(query=request.scope["query_string"].decode("latin-1"))
    if path == "/snapshots":
        url = url.remove_query_params("nextToken").include_query_params(limit=_ALL)
    elif path != ROOT:
        # One more shows that there is a next page. Another makes up for a time that was rounded.
        url = url.include_query_params(limit=(exchange.number("limit", 0) or _USUAL_PAGE) + 2)
    headers = [pair for pair in headers_for(request) if pair[0] != "content-length"]

    async def fetch(ordinal: int) -> _Answer | None:
        with contextlib.suppress(Away, Cut, aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(_SECONDS_FOR_A_LIST),
                peers.session.get(peers.url(ordinal, path, url.query), headers=headers) as response,
            ):
                return _Answer(response.status, await response.read())
        return None

    ordinals = sorted(pods.known)
    answers = dict(zip(ordinals, await asyncio.gather(*map(fetch, ordinals)), strict=True))
    if not (own := answers.get(pods.me)):
        raise Away
    if own.status != 200:
        return Response(own.body, own.status, media_type="application/json")
    lists = {each: json.loads(got.body) for each, got in answers.items() if got and got.status == 200}
    missing = ", ".join(pods.name_of(ordinal) for ordinal in ordinals if ordinal not in lists)
    warning = f"This list lacks what is on {missing}, which did not answer."
    if path == ROOT:
        return _for_client(list(lists.values()), warning if missing else None)
    response = _for_e2b(exchange, [item for items in lists.values() for item in items])
    if missing:
        response.headers["warning"] = f'199 - "{warning}"'
    return response


def _for_client(replies: list[dict[str, Any]], warning: str | None) -> Response:
    # One that is on its way to another replica may be on both.
    records = {record["id"]: record for reply in replies for record in reply["result"]}
    body: dict[str, object] = {"result": sorted(records.values(), key=lambda record: record["created"])}
    if warning:
        body["warnings"] = [{"type": "UserWarning", "message": warning}]
    return Response(json.dumps(body) + "\n", media_type="application/json")


def _for_e2b(exchange: Exchange, items: list[dict[str, Any]]) -> Response:
    if exchange.request.scope["path"] == "/snapshots":
        # They show no time, so the random end of the id stands in for one.
        return exchange.page([(int(item["snapshotID"][-12:], 16) / 1e6, item) for item in items])
    unique = {item["sandboxID"]: item for item in items}.values()
    timed = [(datetime.fromisoformat(item["startedAt"]).timestamp(), item) for item in unique]
    return exchange.page(timed, newest_first=exchange.query.get("order") != "asc")
