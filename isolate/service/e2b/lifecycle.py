"""E2B's REST routes for sandboxes and snapshots. Each takes one of the server's tokens."""

from __future__ import annotations

import asyncio
import copy
import ipaddress
import math
import os
import re
import time
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl, unquote

from starlette.responses import Response

from ...errors import BackendUnavailableError, SandboxError, SandboxNotFoundError, UnsupportedError
from ...policy.rules import Rules
from ...session.ops import suspend
from ..core import decisions, narrowing
from ..core.entry import Entry
from ..core.refusal import Refusal
from ..core.snapshots import Snapshot
from . import helper, network, policies
from .exchange import Exchange, explained, no_content, reply, timestamp
from .fields import Fields
from .sandboxes import (
    KEY,
    USUAL_TIMEOUT,
    Notes,
    find,
    forget_memory,
    is_paused,
    live_of,
    new_token,
    notes_of,
    set_timeout,
    using,
    wake,
)
from .templates import Origin, Templates, limits_in

# The SDKs choose their features by this.
_ENVD_VERSION = "0.6.4"
_MOST_FORKS = 100
_AT_CREATION = (
    *("templateID", "timeout", "metadata", "envVars", "cpuCount", "memoryMB", "secure"),
    *("autoPause", "autoPauseMemory", "autoResume", "allow_internet_access", "network"),
)
_LISTS = ("allowOut", "denyOut")


async def _entry(exchange: Exchange) -> Entry:
    return await find(exchange.service, exchange.caller, exchange.path["id"])


async def _running_entry(exchange: Exchange) -> Entry:
    if is_paused(entry := await _entry(exchange)):
        raise Refusal(409, "The sandbox is paused. Sandbox.connect() resumes it.")
    return entry


def domain_of(host: str) -> str:
    """Under which previews are found, for a client that reached the server at `host`."""
    name, _, port = host.rpartition(":") if host.rpartition(":")[2].isdecimal() else (host, "", "")
    try:
        name = "localhost" if ipaddress.ip_address(name.strip("[]")).is_loopback else name
    except ValueError:
        name = name.removeprefix("api.")
    return f"{name}:{port}" if port else name


def _summary(exchange: Exchange, entry: Entry) -> dict[str, Any]:
    return {
        "sandboxID": entry.id,
        "templateID": notes_of(entry)["template"],
        "alias": notes_of(entry)["template"],
        "clientID": "isolate",
        "envdVersion": _ENVD_VERSION,
        "domain": domain_of(exchange.headers.get("host", "localhost")),
    }


def _connection(exchange: Exchange, entry: Entry) -> dict[str, Any]:
    tokens = {"envdAccessToken": notes_of(entry)["token"]}
    return _summary(exchange, entry) | tokens | {"trafficAccessToken": notes_of(entry)["traffic_token"]}


def _cores(entry: Entry) -> int:
    return math.ceil(entry.policy.limits.cpus or os.cpu_count() or 1)


def _details(exchange: Exchange, entry: Entry) -> dict[str, Any]:
    stored, notes = entry.stored, notes_of(entry)
    return _summary(exchange, entry) | {
        "state": "paused" if is_paused(entry) else "running",
        "metadata": entry.labels,
        "startedAt": timestamp(stored.created),
        "endAt": timestamp(entry.record()["expires"] or stored.last_used),
        "cpuCount": _cores(entry),
        "memoryMB": (stored.memory or 0) // 2**20,
        "diskSizeMB": stored.disk // 2**20,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
        "allowInternetAccess": notes["has_internet"],
        "network": notes["network"],
        "lifecycle": {
            "autoResume": notes["auto_resume"],
            "onTimeout": "pause" if notes["auto_pause"] else "kill",
        },
    }


def _new_notes(request: Fields, origin: Origin) -> Notes:
    wish = request.within("network").only(*_LISTS, "allowPublicTraffic", "maskRequestHost")
    wish.get("allowPublicTraffic", True)
    if not re.fullmatch(r"[!-~]{0,300}", wish.get("maskRequestHost", "")):
        raise Refusal(400, "maskRequestHost: expected a host name, such as 'localhost:${PORT}'.")
    notes: Notes = {
        "template": request.need("templateID"),
        "token": new_token(),
        "traffic_token": new_token(),
        "timeout": request.seconds("timeout", USUAL_TIMEOUT),
        "auto_pause": request.get("autoPause", False),
        "auto_pause_memory": request.get("autoPauseMemory", True),
        "auto_resume": request.within("autoResume").only("enabled").get("enabled", False),
        "has_internet": request.get("allow_internet_access", True),
        "network": {name: value for name, value in wish.given.items() if value or value is False},
        "keeps_memory": True,
        "start": origin.start,
        "ready": origin.ready,
        "is_started": False,
        "contexts": copy.deepcopy(origin.contexts),
    }
    forget_memory(notes)
    return notes


async def create(templates: Templates, exchange: Exchange) -> Response:
    service, caller = exchange.service, exchange.caller
    request = (await exchange.fields()).only(*_AT_CREATION)
    await templates.sweep()  # what is no longer needed must not count against the ceilings
    origin = templates.origin(caller, request.need("templateID"))
    notes, arguments = _new_notes(request, origin), dict(origin.arguments)
    for name, added in (("env", request.table("envVars")), ("limits", limits_in(request))):
        if added:
            arguments[name] = arguments.get(name, {}) | added
    offered = narrowing.pick(caller, service.policies, arguments).policy.network
    rules = network.allowed(offered, request.within("network"), has_internet=notes["has_internet"])
    *earlier, last = policies.attempts(service, arguments)
    options: dict[str, Any] = {"labels": request.table("metadata"), "restore": origin.restore}
    for attempt in (*earlier, last):
        try:
            entry = await service.create(caller, attempt, notes={KEY: notes}, **options)
            break
        except (UnsupportedError, BackendUnavailableError) as error:
            if attempt is last:
                raise
            decisions.log("without-root", owner=caller.name, cause=str(error))
    await _prepare(entry, notes["timeout"], rules)
    return reply(_connection(exchange, entry), 201)


async def _prepare(entry: Entry, timeout: int, rules: Rules | None = None) -> None:
    try:
        if rules:  # before the start command, which is the first of its code to run
            async with entry.use() as sandbox:
                await network.apply(sandbox, rules)
        async with using(entry):
            await set_timeout(entry, timeout)
    except BaseException:
        await entry.destroy("it could not start")
        raise


async def connect(exchange: Exchange) -> Response:
    entry, request = await _entry(exchange), (await exchange.fields()).only("timeout", "memory")
    seconds, was_paused = request.seconds("timeout", USUAL_TIMEOUT), is_paused(entry)
    if was_paused:
        await wake(exchange.service, entry, seconds, memory=request.get("memory", True))
    elif time.time() + seconds > (entry.deadline or 0):
        await set_timeout(entry, seconds)
    async with using(entry):
        return reply(_connection(exchange, entry), 201 if was_paused else 200)


async def describe(exchange: Exchange) -> Response:
    entry = await _entry(exchange)
    return reply(_details(exchange, entry) | {"envdAccessToken": notes_of(entry)["token"]})


async def list_sandboxes(exchange: Exchange) -> Response:
    entries, query = exchange.service.list(exchange.caller), exchange.query
    labels = {unquote(name): unquote(value) for name, value in parse_qsl(query.get("metadata", ""), True)}
    states = ",".join(query.getlist("state")) or "running,paused"
    since = datetime.fromisoformat(query["startedAfter"]).timestamp() if "startedAfter" in query else 0
    found = [
        (entry.stored.created, details)
        for entry in entries
        if KEY in entry.notes and labels.items() <= entry.labels.items() and entry.stored.created >= since
        if (details := _details(exchange, entry))["state"] in states.split(",")
        if query.get("template") in (None, details["templateID"])
    ]
    return exchange.page(found, newest_first=query.get("order") != "asc")


async def kill(exchange: Exchange) -> Response:
    await (await _entry(exchange)).destroy("it was killed")
    return no_content()


async def change_timeout(exchange: Exchange) -> Response:
    entry, request = await _running_entry(exchange), await exchange.fields()
    await set_timeout(entry, request.only("timeout").seconds("timeout", USUAL_TIMEOUT))
    return no_content()


async def pause(exchange: Exchange) -> Response:
    """A pause here always needs the guest to answer, so `requireHealthyGuest` is always met."""
    entry, request = await _running_entry(exchange), await exchange.fields()
    notes_of(entry)["keeps_memory"] = request.only("memory", "requireHealthyGuest").get("memory", True)
    if not await entry.pause():  # it has not been used since a restart of the service
        await entry.set_deadline(None)
    return no_content()


async def update_network(exchange: Exchange) -> Response:
    entry = await _running_entry(exchange)
    wish, notes = (await exchange.fields()).only(*_LISTS, "allow_internet_access"), notes_of(entry)
    has_internet = wish.get("allow_internet_access", True)
    rules = network.allowed(entry.policy.network, wish, has_internet=has_internet)
    async with entry.use() as sandbox:
        await network.apply(sandbox, rules)
    notes["has_internet"] = has_internet
    notes["network"] |= {name: wish.texts(name) for name in _LISTS}
    return no_content()


async def metrics(exchange: Exchange) -> Response:
    """Each request takes a sample, and is given those of the earlier ones too."""
    entry, start, end = await _entry(exchange), exchange.number("start", 0), exchange.number("end", 2**62)
    if is_paused(entry):
        return reply([])
    now = int(time.time())
    async with using(entry) as sandbox:
        limits, samples = sandbox.policy.limits, live_of(entry).samples
        try:
            cores, memory, disk = map(float, await helper.ask(sandbox, None, "measure", entry.workdir))
            used = {"cpuUsedPct": min(100.0, 100 * cores / _cores(entry)), "memUsed": int(memory)}
            used["diskUsed"] = int(disk)
        except (TypeError, ValueError, OverflowError):
            raise Refusal(422, "The sandbox gave a malformed measurement.") from None
    totals = {"cpuCount": _cores(entry), "memTotal": limits.memory or 0, "diskTotal": limits.disk}
    samples.append({"timestamp": timestamp(now), "timestampUnix": now, "memCache": 0, **used, **totals})
    # The client's times are rounded down, and were taken just before it asked.
    return reply([sample for sample in samples if start <= sample["timestampUnix"] <= end + 1])


async def fork(exchange: Exchange) -> Response:
    entry, request = await _running_entry(exchange), (await exchange.fields()).only("count", "timeout")
    seconds = request.seconds("timeout", USUAL_TIMEOUT)
    if not 1 <= (count := request.get("count", 1)) <= _MOST_FORKS:
        raise Refusal(400, f"count: expected 1 to {_MOST_FORKS}.")
    async with using(entry) as sandbox:
        memory = await asyncio.to_thread(suspend.is_possible, sandbox._core)
    results: list[object] = []
    for _ in range(count):
        notes = copy.deepcopy(notes_of(entry))
        notes.update({"token": new_token(), "traffic_token": new_token(), "timeout": seconds})
        if not memory:
            forget_memory(notes)
        try:
            twin = await exchange.service.fork(entry, memory=memory, labels=entry.labels, notes={KEY: notes})
            await _prepare(twin, seconds)
            results.append({"sandbox": _connection(exchange, twin)})
        except SandboxError as error:
            results.append({"error": dict(zip(("code", "message"), explained(error), strict=True))})
    return reply(results, 201)


def _snapshot_info(snapshot: Snapshot) -> dict[str, object]:
    return {"snapshotID": snapshot.id, "names": [snapshot.name] if snapshot.name else []}


async def take_snapshot(templates: Templates, exchange: Exchange) -> Response:
    """It has the files alone. A context that has lost its variables says so at its next cell."""
    entry, request = await _running_entry(exchange), (await exchange.fields()).only("name", "memory")
    name = templates.checked_name(request.get("name", "")) if request.get("name", "") else None
    return reply(_snapshot_info(await exchange.service.snapshots.take(entry, name)), 201)


async def list_snapshots(exchange: Exchange) -> Response:
    query = exchange.query
    return exchange.page(
        [
            (snapshot.created, _snapshot_info(snapshot))
            for snapshot in exchange.service.snapshots.list(exchange.caller)
            if KEY in snapshot.notes and query.get("sandboxID") in (None, snapshot.sandbox)
            if query.get("name") in (None, snapshot.name, snapshot.id)
        ]
    )


async def delete_template(templates: Templates, exchange: Exchange) -> Response:
    try:
        await exchange.service.snapshots.delete(exchange.caller, exchange.path["id"])
    except SandboxNotFoundError:
        await templates.delete(exchange.caller, exchange.path["id"])
    return no_content()
