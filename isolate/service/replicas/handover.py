"""A replica that is scaled away has no successor, so it gives what it has paused to those that stay.

Only files travel: a checkpoint of memory belongs to the node that took it. A request is a line of JSON with
the record, and then the snapshot.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import random
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...errors import SandboxError
from ...host.durable import sync
from ..core import decisions, tasks
from ..core.callers import Holding
from ..core.entry import Entry
from ..core.refusal import Refusal
from ..core.service import Service
from ..core.snapshots import Snapshot
from ..core.store import FILES, SANDBOXES, SNAPSHOTS, VERSION, Record, writing
from .control_plane import ApiUnavailable
from .ids import maker_of
from .leases import Leases
from .peers import Away, Cut, Peers
from .pods import Pods

# In a sandbox's folder: another replica may have it, though that one's answer never came.
_SENT = "sent"
_AT_ONCE = 8
_PIECE = 2**20


class Handover:
    def __init__(self, service: Service, pods: Pods, peers: Peers, leases: Leases) -> None:
        self._service, self._store = service, service.store
        self._pods, self._peers, self._leases = pods, peers, leases
        self._sending = asyncio.Semaphore(_AT_ONCE)
        self.route = Route("/adopt", self._receive, methods=["POST"])

    async def give_if_scaled_away(self) -> None:
        """After the drain. What no replica takes stays on the volume, and is back if this replica is."""
        try:
            wanted = await self._pods.wanted()
        except ApiUnavailable as error:
            return decisions.log("not-handed-over", level=logging.WARNING, cause=error.cause)
        if self._pods.me >= wanted > 0:
            await asyncio.gather(
                *(self._give_sandbox(entry, wanted) for entry in self._service.every()),
                *(self._give_snapshot(snapshot, wanted) for snapshot in self._service.snapshots.every()),
            )
        return None

    async def drop_those_given(self) -> None:
        """At the start, so that no sandbox is on two replicas."""
        for entry in self._service.every():
            if (self._store.folder(SANDBOXES, entry.id) / _SENT).exists():
                holder, is_unsure = await self._peers.search("has_sandbox", owner=entry.owner, key=entry.id)
                if holder is not None:
                    await self._let_go(entry, holder)
                elif is_unsure:  # it is kept, since this may be the only copy
                    decisions.log("maybe-handed-over", level=logging.WARNING, sandbox=entry.id)

    async def _give_sandbox(self, entry: Entry, wanted: int) -> None:
        holder = None
        async with self._sending, entry._changing:
            if entry.state == "paused":
                with contextlib.suppress(OSError):
                    (self._store.folder(SANDBOXES, entry.id) / _SENT).touch()
                holder = await self._give(SANDBOXES, attrs.asdict(entry.stored), wanted)
        if holder is not None:
            await self._let_go(entry, holder)

    async def _let_go(self, entry: Entry, holder: int) -> None:
        await entry.destroy(f"it was handed over to {self._pods.name_of(holder)}")

    async def _give_snapshot(self, snapshot: Snapshot, wanted: int) -> None:
        async with self._sending:
            fields = attrs.asdict(snapshot, filter=attrs.filters.exclude("path"))
            if await self._give(SNAPSHOTS, fields, wanted) is not None:
                await asyncio.to_thread(self._store.remove, SNAPSHOTS, snapshot.id)

    async def _give(self, kind: str, fields: dict[str, Any], wanted: int) -> int | None:
        """The replica that has taken it."""

        async def body() -> AsyncIterator[bytes]:
            head = {"version": VERSION, "kind": kind, "giver": self._pods.me, "fields": fields}
            yield json.dumps(head).encode() + b"\n"
            with (self._store.folder(kind, fields["id"]) / FILES).open("rb") as file:
                while piece := await asyncio.to_thread(file.read, _PIECE):
                    yield piece

        staying = [ordinal for ordinal in self._peers.others() if ordinal < wanted]
        for ordinal in random.sample(staying, len(staying)):
            try:
                async with self._peers.session.post(self._peers.url(ordinal, "/adopt"), data=body()) as reply:
                    if reply.ok:
                        return ordinal
            except Away:
                continue
            except (Cut, aiohttp.ClientError):
                break  # that one may have it, so no other may get it
        decisions.log("not-handed-over", level=logging.ERROR, owner=fields["owner"], id=fields["id"])
        return None

    async def _receive(self, request: Request) -> Response:
        pieces, start = request.stream(), b""
        while b"\n" not in start:
            start += await anext(pieces)
        line, _, start = start.partition(b"\n")
        head = json.loads(line)
        kind, fields = head["kind"], head["fields"]
        if head["version"] != VERSION or kind not in (SANDBOXES, SNAPSHOTS) or maker_of(fields["id"]) is None:
            raise Refusal(400, "This release cannot read that record.")
        record = Record(**fields) if kind == SANDBOXES else Snapshot(**fields)
        size = max(record.disk, record.saved) if isinstance(record, Record) else record.size
        with self._service.reserving(record.owner, size), self._store.scratch_file() as path:
            with writing(), path.open("xb") as file:
                file.write(start)
                async for piece in pieces:
                    await asyncio.to_thread(file.write, piece)
            await asyncio.to_thread(sync, path)
            self._service.admit(record.owner, Holding(sandboxes=int(kind == SANDBOXES)))
            if self._store.folder(kind, record.id).exists():
                raise Refusal(409, "This replica has one of that id.")
            path.rename(self._store.make_folder(kind, record.id) / FILES)
        try:
            await asyncio.to_thread(self._store.write, kind, fields)
            if isinstance(record, Record):
                await tasks.finish(self._adopt(record, head["giver"]))
            else:
                self._service.snapshots.add(record)
        except SandboxError:
            await asyncio.to_thread(self._store.remove, kind, record.id)
            raise
        decisions.log("adopted", owner=record.owner, id=record.id, name=record.name)
        return Response(status_code=204)

    async def _adopt(self, record: Record, giver: int) -> None:
        if not record.name:
            return await self._service.adopt(record)
        key = self._leases.key(record.owner, record.name)
        # Or a request that the Lease sends here would make a new sandbox of that name first.
        async with self._service.turn(record.owner, record.name):
            is_taken = await self._leases.take(key, giver=giver) == self._pods.me
            try:
                return await self._service.adopt(record)
            finally:
                if is_taken:
                    await self._leases.drop(key)
