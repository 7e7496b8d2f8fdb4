"""The table of sandboxes: who owns which, under what name, within what ceilings."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from ...errors import SandboxNotFoundError
from ...handles.sandbox import AsyncSandbox
from . import decisions, narrowing, requests, tasks
from .callers import Caller, Ceilings, Holding
from .entry import STOPPING, Entry
from .names import Names, UnsharedNames
from .narrowing import DEFAULT, NamedPolicy, Settings
from .pools import WarmPool
from .refusal import NameTaken, Refusal
from .snapshots import Snapshots
from .store import SANDBOXES, Record, Store

Start = Callable[[], Coroutine[Any, Any, AsyncSandbox]]

_SECONDS_BETWEEN_SWEEPS = 0.25
_MOST_ENDINGS = 10_000
_PAUSES_AT_ONCE = 16
_LOST = "it was lost, because the service was killed while it ran"


class Service:
    """Use it within `running()`, on one event loop.

    Attributes:
        at_start: A route set's functions that read the store, once it is open.
        also_held: What else counts against an owner's ceilings, such as builds, by a key of the holder's.
        kept_files: An owner and a size for each file on the host that lasts as long as its key does.
        built_images: By such a key, an owner and an image that was built for it under a policy with root.
    """

    def __init__(
        self,
        store: Store,
        *,
        policies: Mapping[str, NamedPolicy] = {},
        callers: Iterable[Caller] = (),
        ceilings: Ceilings | None = None,
        names: Names | None = None,
    ) -> None:
        self.store = store
        self.scratch_file = store.scratch_file
        self.policies = {DEFAULT: NamedPolicy(), **policies}
        self.snapshots = Snapshots(self)
        self.pools: dict[str, WarmPool] = {}
        self.at_start = list[Callable[[], None]]()
        self.also_held: dict[str, tuple[str, Holding]] = {}
        self.kept_files = weakref.WeakKeyDictionary[object, tuple[str, int]]()
        self.built_images: dict[str, tuple[str, str]] = {}
        self.accepting = False
        self.unsaved = 0
        self.saving = asyncio.Semaphore(_PAUSES_AT_ONCE)
        self._callers = {caller.name: caller for caller in callers}
        self.ceilings = ceilings or Ceilings()
        self._names = names or UnsharedNames()
        self._entries: dict[str, Entry] = {}
        self._named: dict[tuple[str, str], Entry] = {}
        self._naming = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._reserved = list[tuple[str, int]]()
        self._endings: dict[tuple[str, str], str] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as cleanup:
            self.store.open(cleanup.enter_context(contextlib.ExitStack()))
            await self._load()
            cleanup.push_async_callback(self.drain)
            for name, named in self.policies.items():
                if named.pool:
                    self.pools[name] = WarmPool(
                        name, narrowing.settings_of(named, {}, trusted=True), named.pool
                    )
                    await self.pools[name].open()
            cleanup.callback(tasks.start(self._sweep()).cancel)
            self.accepting = True
            yield

    async def drain(self) -> None:
        """Pause all that lasts, and destroy the rest. Nothing starts or resumes afterwards."""
        self.accepting = False

        async def put_away(entry: Entry) -> None:
            if entry.held:
                await entry.destroy("the service stopped")
            elif not await entry.pause_or_destroy(STOPPING):
                self.unsaved += 1

        entries = (entry for entry in self._entries.values() if entry.held or entry.takes_memory)
        await asyncio.gather(*map(put_away, entries), *(pool.close() for pool in self.pools.values()))

    async def create(
        self,
        caller: Caller,
        arguments: dict[str, Any],
        *,
        name: str | None = None,
        idle: object = None,
        labels: object = None,
        held: bool = False,
        restore: str | Path | None = None,
        notes: dict[str, Any] | None = None,
    ) -> Entry:
        """The sandbox of that name, or a new one. `restore` is a path that the service chose."""
        requests.check_size(arguments)
        named = self._pick(caller, arguments)
        settings = narrowing.settings_of(named, arguments, trusted=caller.trusted)
        seconds = requests.idle_of(idle, named.idle)
        record = _new_record(self._names.new_id(), caller, arguments, settings, name, seconds, labels)
        record.restored, record.notes = restore is not None, notes or {}

        async def start() -> AsyncSandbox:
            pool = self.pools.get(arguments.get("policy", DEFAULT))
            if pool and restore is None and pool.settings == settings and (ready := pool.take()):
                return ready
            return await settings.sandbox(None if restore is None else os.fspath(restore)).__aenter__()

        async with self.turn(caller.name, record.name):
            if entry := await self._of_name(caller.name, record.name):
                _check_same(entry, record, settings, compare_idle=idle is not None)
                entry.touch()
                return entry
            return await self._add(record, settings, start, held=held)

    async def fork(
        self,
        entry: Entry,
        *,
        memory: bool,
        name: str | None = None,
        idle: object = None,
        labels: object = None,
        held: bool = False,
        notes: dict[str, Any] | None = None,
    ) -> Entry:
        owner, stored = Caller(entry.owner, entry.stored.trusted), entry.stored
        seconds = requests.idle_of(idle, narrowing.pick(owner, self.policies, entry.arguments).idle)
        record = _new_record(
            self._names.new_id(), owner, entry.arguments, entry.settings, name, seconds, labels
        )
        record.notes, record.allow = notes or {}, stored.allow
        async with self.turn(entry.owner, record.name), entry.use(only_reads=True) as sandbox:
            if await self._of_name(entry.owner, record.name):
                raise NameTaken(f"name: you have a sandbox named {name!r} already. Give the copy another.")
            record.state_lost = stored.state_lost and memory is True
            return await self._add(record, entry.settings, lambda: sandbox.fork(memory=memory), held=held)

    async def find(self, caller: Caller, name_or_id: str) -> Entry:
        """Another's sandbox looks just like one that does not exist."""
        key = (caller.name, name_or_id)
        entry = self._entries.get(name_or_id)
        if entry and entry.owner == caller.name and entry.state in ("running", "paused"):
            return entry
        if entry and entry.owner == caller.name and entry.state == "destroyed":
            await entry.ended.wait()  # only then is its cause on record
        async with self.turn(*key) if key in self._naming else contextlib.nullcontext():
            if entry := await self._of_name(*key):
                return entry
        decisions.log("not-found", owner=caller.name, sandbox=name_or_id[:200])
        if cause := self._endings.get(key):
            raise SandboxNotFoundError(f"The sandbox {name_or_id!r} is gone: {cause}. Make a new one.")
        raise SandboxNotFoundError(
            f"You have no sandbox with the name or id {name_or_id[:200]!r}. `isolate ps` lists yours."
        )

    def every(self) -> Sequence[Entry]:
        """Those of all owners, oldest first."""
        return [entry for entry in self._entries.values() if entry.state in ("running", "paused")]

    def list(self, caller: Caller) -> Sequence[Entry]:
        return [entry for entry in self.every() if entry.owner == caller.name]

    def by_id(self, id: str) -> Entry | None:
        """Whoever owns it. This is for a route that checks a token of the sandbox's own."""
        entry = self._entries.get(id)
        return entry if entry and entry.state in ("running", "paused") else None

    def by_name(self, owner: str, name: str) -> Entry | None:
        return self._named.get((owner, name))

    def ending_of(self, name_or_id: str, owner: str | None) -> str | None:
        """Why it is gone, if it went lately. With no owner, it may have been anyone's."""
        causes = (self._endings.get((each, name_or_id)) for each in ([owner] if owner else self._callers))
        return next(filter(None, causes), None)

    def holding(self, owner: str | None = None) -> Holding:
        entries = [entry for entry in self._entries.values() if owner in (None, entry.owner)]
        others = [held for whose, held in self.also_held.values() if owner in (None, whose)]
        files = (*self._reserved, *self.kept_files.values())
        return Holding(
            len(entries) + sum(held.sandboxes for held in others),
            sum(entry.stored.memory or math.inf for entry in entries if entry.takes_memory)
            + sum(held.memory for held in others),
            sum(max(entry.stored.disk, entry.stored.saved) for entry in entries)
            + sum(held.disk for held in others)
            + self.snapshots.bytes_held(owner)
            + sum(size for whose, size in files if owner in (None, whose)),
        )

    @contextlib.contextmanager
    def reserving(self, owner: str, disk: int) -> Iterator[None]:
        """For a file on its way to or from a client, which counts against the ceilings meanwhile."""
        self.admit(owner, Holding(disk=disk))
        self._reserved.append((owner, disk))
        try:
            yield
        finally:
            self._reserved.remove((owner, disk))

    def _check_accepting(self) -> None:
        if not self.accepting:
            raise Refusal(503, "The service is stopping, and did nothing. Try again when it has restarted.")

    def admit(self, owner: str, more: Holding) -> None:
        self._check_accepting()
        caller = self._callers.get(owner)
        if caller and caller.ceilings != Ceilings():
            caller.ceilings.check(self.holding(owner), more, status=429, whose="Your token's")
        self.ceilings.check(self.holding(), more, status=503, whose="The service is full. Its")

    async def confirm(self, owner: str, more: Holding) -> None:
        """`admit` over all replicas. `more` is counted here first, so two at once cannot both pass."""
        caller = self._callers.get(owner)
        if caller and caller.ceilings != Ceilings() and (others := await self._names.held_elsewhere(owner)):
            amounts = zip(more, self.holding(owner), *others, strict=True)
            before = Holding._make(sum(held) - wanted for wanted, *held in amounts)
            caller.ceilings.check(before, more, status=429, whose="Your token's")

    async def adopt(self, record: Record) -> None:
        """One that is paused in the store. If another replica has its name by now, it keeps only its id."""
        entry = Entry(self, record, None, held=False)
        try:
            await self._claim(entry)
        except NameTaken:
            decisions.log("name-lost", level=logging.WARNING, sandbox=record.id, name=record.name)
            entry.name = record.name = None
        self._entries[record.id] = entry

    def settings_of(self, record: Record) -> Settings:
        owner = self._callers.get(record.owner) or Caller(record.owner)
        named = self._pick(owner, record.arguments)
        return narrowing.settings_of(named, record.arguments, trusted=record.trusted)

    def _pick(self, caller: Caller, arguments: dict[str, Any]) -> NamedPolicy:
        """An image that was built for the caller runs as it was built, where the policy gives root."""
        named, image = narrowing.pick(caller, self.policies, arguments), arguments.get("image")
        if image and named.policy.allow_root and (caller.name, image) in self.built_images.values():
            return attrs.evolve(named, images=(image,), policy=attrs.evolve(named.policy, as_built=True))
        return named

    async def forget(self, entry: Entry, cause: str) -> None:
        del self._entries[entry.id]
        if entry.name and self._named.get((entry.owner, entry.name)) is entry:
            try:
                await self._names.release(entry.owner, entry.name, entry.id)
            finally:
                del self._named[entry.owner, entry.name]
        self._note_ending(entry.stored, cause)

    def _note_ending(self, record: Record, cause: str) -> None:
        for known_as in filter(None, (record.id, record.name)):
            self._endings[record.owner, known_as] = cause
        while len(self._endings) > _MOST_ENDINGS:
            del self._endings[next(iter(self._endings))]

    def turn(self, owner: str, name: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        """Of those who ask for one name at once, the first makes it and the others find it."""
        return self._naming.setdefault((owner, name), asyncio.Lock()) if name else contextlib.nullcontext()

    async def _of_name(self, owner: str, name: str | None) -> Entry | None:
        entry = self._named.get((owner, name or ""))
        if entry and (work := entry.due(time.time())):
            await tasks.finish(work)
        if entry and entry.state == "destroyed":
            await entry.ended.wait()
            return None
        return entry

    async def _add(self, record: Record, settings: Settings, start: Start, *, held: bool) -> Entry:
        self.admit(record.owner, more := Holding(1, record.memory or math.inf, record.disk))
        entry = self._entries[record.id] = Entry(self, record, settings, held=held)
        try:
            await self._claim(entry)
            await self.confirm(record.owner, more)
            self._check_accepting()
            await entry.begin(start)
        except BaseException:
            await entry.destroy("it could not start")
            raise
        facts: dict[str, Any] = {"policy": record.arguments.get("policy"), "backend": record.backend}
        decisions.log("created", owner=record.owner, sandbox=record.id, name=record.name, **facts)
        return entry

    async def _claim(self, entry: Entry) -> None:
        if entry.name:
            await self._names.claim(entry.owner, entry.name, entry.id)
            self._named[entry.owner, entry.name] = entry

    async def _load(self) -> None:
        self.snapshots.load()
        paused = []
        for load in self.at_start:
            load()
        for record in sorted(self.store.load(SANDBOXES, Record), key=lambda record: record.created):
            if record.state == "paused":
                paused.append(record)
                continue
            self.store.remove(SANDBOXES, record.id)
            self._note_ending(record, _LOST)
            decisions.log(
                "lost", level=logging.WARNING, owner=record.owner, sandbox=record.id, name=record.name
            )
        await asyncio.gather(*map(self.adopt, paused))

    async def _sweep(self) -> None:
        while True:
            now = time.time()
            for entry in tuple(self._entries.values()):
                if work := entry.due(now):
                    tasks.start(work)
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)


def _new_record(
    id: str,
    caller: Caller,
    arguments: dict[str, Any],
    settings: Settings,
    name: object,
    idle: float | None,
    labels: object,
) -> Record:
    limits, now = settings.policy.limits, time.time()
    return Record(
        id=id,
        owner=caller.name,
        name=requests.name_of(name),
        trusted=caller.trusted,
        arguments=arguments,
        backend=settings.backend.name,
        memory=limits.memory,
        disk=limits.disk,
        labels=requests.labels_of(labels),
        notes={},
        created=now,
        last_used=now,
        idle=idle,
        lifetime=limits.lifetime,
    )


def _check_same(entry: Entry, wanted: Record, settings: Settings, *, compare_idle: bool) -> None:
    """Labels, `idle` and `restore` count only if they are given. No value is quoted: it may be a secret."""
    has, asked = (
        attrs.asdict(each.policy, recurse=False) | attrs.asdict(each, recurse=False) | {"policy": None}
        for each in (entry.settings, settings)
    )
    different = [name.lstrip("_") for name in has if has[name] != asked[name]]
    different += ["idle"] * (compare_idle and wanted.idle != entry.stored.idle)
    different += ["labels"] * (bool(wanted.labels) and wanted.labels != entry.labels)
    different += ["restore"] * (wanted.restored and not entry.stored.restored)
    if different:
        raise NameTaken(
            f"The sandbox {entry.name!r} exists with other arguments: {', '.join(different)}. Use "
            "client.get() or the flag --in to take it as it is, destroy it first, or choose another name."
        )
