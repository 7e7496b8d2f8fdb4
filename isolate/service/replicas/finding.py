"""Where a sandbox is that this replica does not have.

An id names its maker, and a name has a Lease. All replicas are asked only about a sandbox that may have been
handed over, a snapshot, a signed URL, or a name while the API server is away.
"""

from __future__ import annotations

import asyncio

from ..core.service import Service
from .control_plane import ApiUnavailable
from .ids import maker_of
from .incoming import Incoming
from .peers import Away
from .replica import Replica

_MOST_REMEMBERED = 100_000
# The longest path, quoted. Every replica hashes it once for each of its sandboxes.
_LONGEST_QUERY = 13_000
# Some searches need no token, and each costs a request to every replica.
_SEARCHES_AT_ONCE = 8


class Lost(Exception):
    """Its text is the cause."""


class Finder:
    def __init__(self, replica: Replica, service: Service) -> None:
        self._replica, self._service, self._pods = replica, service, replica.pods
        self._moved: dict[str, int] = {}
        self._searching = {has_token: asyncio.Semaphore(_SEARCHES_AT_ONCE) for has_token in (False, True)}

    async def holder(self, owner: str | None, key: str, *, is_passed_on: bool) -> int:
        """This replica, if none has it: its own routes then say so."""
        if (maker := maker_of(key)) is not None:
            return await self._by_id(owner, key, maker, is_passed_on)
        return await self._by_name(owner, key) if owner else self._pods.me

    def forget(self, id: str) -> None:
        self._moved.pop(id, None)

    async def keeper_of_snapshot(self, owner: str, key: str) -> int | None:
        if self._replica.answers.has_snapshot(owner, key):
            return self._pods.me
        keeper, is_unsure = await self._search(True, "has_snapshot", owner=owner, key=key)
        if keeper is None and is_unsure and maker_of(key) is not None:
            raise Away
        return keeper

    async def signer(self, request: Incoming) -> int:
        query = request.scope["query_string"].decode("latin-1")
        facts = {"query": query, "operation": "read" if request.method == "GET" else "write"}
        if request.hops or len(query) > _LONGEST_QUERY or self._replica.answers.has_signed(**facts):
            return self._pods.me
        signer, _ = await self._search(False, "has_signed", **facts)
        return self._pods.me if signer is None else signer

    async def _by_name(self, owner: str, name: str) -> int:
        me, leases = self._pods.me, self._replica.leases
        if leases.is_in_use(key := leases.key(owner, name)):
            return me
        try:
            holder = await leases.holder(key)
        except ApiUnavailable:
            holder, _ = await self._search(True, "has_sandbox", owner=owner, key=name)
            if holder is None:
                raise
        if holder is None or leases.is_in_use(key):
            return me
        if await self._pods.seems_removed(holder):
            raise Lost(f"it was lost when the replica {self._pods.name_of(holder)} was removed")
        if holder == me and not self._service.ending_of(name, owner):
            raise Lost(f"it was lost when the replica {self._pods.name_of(me)} restarted")
        return holder

    async def _by_id(self, owner: str | None, id: str, maker: int, is_passed_on: bool) -> int:
        me = self._pods.me
        moved = self._moved.get(id)
        if moved is not None and moved in self._pods.known and not is_passed_on:
            return moved
        is_removed = await self._pods.seems_removed(maker)
        if maker != me and not is_removed and not is_passed_on:
            return maker
        holder, is_unsure = await self._search(owner is not None, "has_sandbox", owner=owner, key=id)
        if holder is not None:
            self._moved[id] = holder
            if len(self._moved) > _MOST_REMEMBERED:
                self.forget(next(iter(self._moved)))
            return holder
        if is_unsure and not self._service.accepting:  # it may just have been handed over
            raise Away
        if self._replica.answers.has_sandbox(owner, id):
            return me
        if cause := self._service.ending_of(id, owner):
            raise Lost(cause)
        if self._replica.ids.is_of_this_process(id):
            return me
        if is_unsure:
            raise Away
        if maker == me or is_removed:
            raise Lost(f"it was lost when the replica {self._pods.name_of(maker)} stopped, if not before")
        return me

    async def _search(self, has_token: bool, question: str, **facts: object) -> tuple[int | None, bool]:
        async with self._searching[has_token]:
            return await self._replica.peers.search(question, **facts)
