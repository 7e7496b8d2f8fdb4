"""Snapshots that stay on the service, for new sandboxes to start from."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from ...errors import SandboxNotFoundError
from . import decisions, tasks
from .callers import Caller, Holding
from .entry import Entry, Keeper
from .refusal import Refusal
from .store import FILES, SNAPSHOTS, typed

_MOST_FOR_AN_OWNER = 1000


@attrs.define(kw_only=True)
class Snapshot:
    """`arguments` and `notes` are those of the sandbox that it was taken from."""

    id: str = typed(str)
    name: str | None = typed(str, None)
    owner: str = typed(str)
    sandbox: str = typed(str)
    arguments: dict[str, Any] = typed(dict, repr=False)
    notes: dict[str, Any] = typed(dict, repr=False)
    created: float = typed(float, int)
    size: int = typed(int)
    path: Path = attrs.field(init=False, default=None)


class Snapshots:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._all: dict[str, Snapshot] = {}
        self._unfinished: dict[str, Snapshot] = {}

    def load(self) -> None:
        for snapshot in sorted(self._keeper.store.load(SNAPSHOTS, Snapshot), key=lambda each: each.created):
            self.add(snapshot)

    def add(self, snapshot: Snapshot) -> None:
        """One that is in the store."""
        snapshot.path = self._keeper.store.folder(SNAPSHOTS, snapshot.id) / FILES
        self._all[snapshot.id] = snapshot

    def every(self) -> Sequence[Snapshot]:
        return tuple(self._all.values())

    def bytes_held(self, owner: str | None) -> int:
        every = (*self._all.values(), *self._unfinished.values())
        return sum(snapshot.size for snapshot in every if owner in (None, snapshot.owner))

    def list(self, caller: Caller) -> Sequence[Snapshot]:
        return [snapshot for snapshot in self._all.values() if snapshot.owner == caller.name]

    def find(self, caller: Caller, id_or_name: str) -> Snapshot:
        """Of several with one name, the latest."""
        for snapshot in reversed(self.list(caller)):
            if id_or_name in (snapshot.id, snapshot.name):
                return snapshot
        raise SandboxNotFoundError(f"You have no snapshot {id_or_name[:200]!r}. List them, or take one.")

    async def take(self, entry: Entry, name: str | None = None) -> Snapshot:
        return await tasks.finish(self._take(entry, name))

    async def delete(self, caller: Caller, id_or_name: str) -> None:
        snapshot = self._all.pop(self.find(caller, id_or_name).id)
        await asyncio.to_thread(self._keeper.store.remove, SNAPSHOTS, snapshot.id)
        decisions.log("snapshot-deleted", owner=caller.name, snapshot=snapshot.id)

    async def _take(self, entry: Entry, name: str | None) -> Snapshot:
        if len(self.list(Caller(entry.owner))) >= _MOST_FOR_AN_OWNER:
            raise Refusal(429, f"You have {_MOST_FOR_AN_OWNER} snapshots, which is the most. Delete one.")
        store = self._keeper.store
        snapshot = Snapshot(
            id=secrets.token_hex(10),
            name=name,
            owner=entry.owner,
            sandbox=entry.id,
            arguments=entry.arguments,
            notes=dict(entry.notes),
            created=time.time(),
            size=entry.stored.disk,  # until it is known
        )
        self._keeper.admit(entry.owner, Holding(disk=snapshot.size))
        self._unfinished[snapshot.id] = snapshot
        try:
            await self._keeper.confirm(entry.owner, Holding(disk=snapshot.size))
            snapshot.path = store.make_folder(SNAPSHOTS, snapshot.id) / FILES
            async with entry.use() as sandbox:
                await sandbox.snapshot(snapshot.path)
            snapshot.size = snapshot.path.stat().st_size
            fields = attrs.asdict(snapshot, filter=attrs.filters.exclude("path"))
            await asyncio.to_thread(store.write, SNAPSHOTS, fields)
        except BaseException:
            await asyncio.to_thread(store.remove, SNAPSHOTS, snapshot.id)
            raise
        finally:
            del self._unfinished[snapshot.id]
        self._all[snapshot.id] = snapshot
        decisions.log("snapshot-taken", owner=entry.owner, sandbox=entry.id, snapshot=snapshot.id)
        return snapshot
