"""One sandbox that the service holds, running or paused."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, Literal, Protocol

import attrs

from ...errors import PolicyError, SandboxClosedError, SandboxError
from ...handles.sandbox import AsyncSandbox
from ...policy import Policy
from ..arguments import encode_policy
from . import decisions, pausing, tasks
from .callers import Holding
from .narrowing import Settings
from .processes import Background, Processes
from .store import SANDBOXES, Record, Store

# How long a pause lets the calls in progress go on.
_SECONDS_FOR_CALLS = 5.0
STOPPING = "stopping"


class Keeper(Protocol):
    """What an entry needs of its service."""

    store: Store
    saving: asyncio.Semaphore

    def settings_of(self, record: Record) -> Settings: ...

    def admit(self, owner: str, more: Holding) -> None: ...

    async def confirm(self, owner: str, more: Holding) -> None: ...

    async def forget(self, entry: Entry, cause: str) -> None: ...


class Entry:
    """
    Attributes:
        held: Whether it dies with the client that made it, and so has no record on disk.
        live: For a route set's things that belong to the present `AsyncSandbox`. A pause empties it.
        has_moved: Whether a resume has changed the workdir, which open handles then have to be told.
    """

    def __init__(self, keeper: Keeper, stored: Record, settings: Settings | None, *, held: bool) -> None:
        self.stored, self.held = stored, held
        self.id, self.name, self.owner = stored.id, stored.name, stored.owner
        self.labels, self.notes, self.arguments = stored.labels, stored.notes, stored.arguments
        self.live: dict[str, Any] = {}
        self.processes = Processes()
        self.ended = asyncio.Event()
        self.takes_memory = stored.state != "paused"
        self.has_moved = False
        self._keeper, self._settings = keeper, settings
        self._sandbox: AsyncSandbox | None = None
        self._changing = asyncio.Lock()
        self._users = 0
        self._calls = 0
        self._no_calls = asyncio.Event()
        self._cause = ""
        self._is_pausing = self._is_saving = False
        self._is_on_disk = stored.state == "paused"

    @property
    def state(self) -> str:
        return self.stored.state

    @property
    def backend(self) -> str:
        return self.stored.backend

    @property
    def workdir(self) -> str:
        return self.stored.workdir

    @property
    def deadline(self) -> float | None:
        return self.stored.deadline

    @property
    def settings(self) -> Settings:
        """For one that an earlier service paused, this raises if its named policy no longer allows it."""
        try:
            self._settings = self._settings or self._keeper.settings_of(self.stored)
        except PolicyError as error:
            raise PolicyError(
                f"The paused sandbox {self.name or self.id!r} cannot resume as things are now: {error} Its "
                "files are kept until it is destroyed."
            ) from None
        return self._settings

    @property
    def policy(self) -> Policy:
        """One that cannot resume has been granted nothing, and can still be found and destroyed."""
        try:
            return self.settings.policy
        except SandboxError:
            return Policy()

    def shown_policy(self) -> dict[str, Any]:
        """For `decode_policy`: no secret's value, and nothing of the host's unless the client is trusted."""
        shown = encode_policy(self.policy)
        if self.stored.trusted:
            return shown | {"secrets": [secret | {"value": "hidden"} for secret in shown["secrets"]]}
        hidden = ("mounts", "devices", "secrets", "gpus")
        shown["network"]["hosts"] = {}
        return {name: value for name, value in shown.items() if name not in hidden}

    def record(self) -> dict[str, Any]:
        stored, (expires, _) = self.stored, self._next_limit()
        shown = ("id", "name", "backend", "state", "labels", "workdir", "created", "last_used", "idle")
        return {
            **{name: getattr(stored, name) for name in shown},
            "policy": stored.arguments.get("policy"),
            "expires": None if expires == math.inf else expires,
        }

    async def begin(self, start: Callable[[], Coroutine[Any, Any, AsyncSandbox]]) -> None:
        """If this fails or is cancelled, the caller destroys the entry."""
        async with self._changing:
            self._sandbox = sandbox = await start()
            self.stored.workdir, self.stored.state = sandbox.workdir, "running"
            self.stored.created = self.stored.last_used = time.time()
            pausing.note_network(sandbox, self.stored)
            # Only so that a successor can tell that it was lost.
            await self._write(durably=False)

    @contextlib.asynccontextmanager
    async def use(self, *, stream: bool = False, only_reads: bool = False) -> AsyncIterator[AsyncSandbox]:
        """The running sandbox, resumed if need be. A pause waits a while for this, unless it is a stream.

        If the pause goes ahead, what the block changed may not have been saved, so leaving it raises.
        """
        self._users += 1
        try:
            while (sandbox := self._sandbox) is None or self._is_pausing or self.state != "running":
                await self.resume()
            self._calls += not stream
            try:
                yield sandbox
            except SandboxClosedError:
                self._check_not_paused(sandbox)
                raise
            finally:
                self._calls -= not stream
                if not self._calls:
                    self._no_calls.set()
            if not (stream or only_reads):
                async with self._changing if self._is_saving else contextlib.nullcontext():
                    self._check_not_paused(sandbox)
        finally:
            self._users -= 1
            self.touch()

    def _check_not_paused(self, used: AsyncSandbox) -> None:
        if self._sandbox is not used and self.state != "destroyed":
            raise SandboxClosedError(
                "The sandbox was paused during this call, so what the call did may be lost, in whole or in "
                "part. It resumes on its next use."
            )

    def touch(self) -> None:
        self.stored.last_used = time.time()

    def take_state_lost(self) -> bool:
        """True once, after it has resumed without its memory."""
        lost, self.stored.state_lost = self.stored.state_lost, False
        return lost

    async def spawn(
        self, argv: Sequence[str] | None, *, tag: str | None = None, **options: Any
    ) -> Background:
        async with self.use() as sandbox:
            with self.processes.room():
                handle = await sandbox.spawn(argv, **options)
                process = Background(handle, list(argv or handle._core.argv), tag, options)
                self.processes.add(process)
                return process

    async def store(self) -> None:
        """Call it after changing `notes`."""
        async with self._changing:
            if self.state != "destroyed":
                await self._write(durably=self.state == "paused")

    async def set_deadline(
        self, seconds: float | None, then: Literal["destroy", "pause"] = "destroy"
    ) -> None:
        """A pause clears it, unless that is only because the service stops."""
        self.stored.deadline = None if seconds is None else time.time() + seconds
        self.stored.at_deadline = then
        if self.state == "paused":
            await self.store()

    async def pause(self, cause: str = "asked") -> bool:
        """False if it was paused already. If it cannot be saved, this raises and it goes on running."""
        return await tasks.finish(self._pause(cause))

    async def resume(self) -> None:
        await tasks.finish(self._resume())

    async def destroy(self, cause: str = "it was destroyed") -> None:
        await tasks.finish(self._destroy(cause))

    def due(self, now: float) -> Coroutine[Any, Any, object] | None:
        """What time or the sandbox's own death calls for, if anything."""
        if self._changing.locked() or self.state not in ("running", "paused"):
            return None
        if self._sandbox and not self._sandbox.alive:
            running = self._sandbox._core._running
            return self._destroy(str(running.error()).rstrip(".") if running else "it was closed")
        when, limit = self._next_limit()
        if now < when:
            return None
        if limit == "deadline" and self.stored.at_deadline == "pause":
            return self.pause_or_destroy("deadline")
        return self._destroy(f"its {limit} ran out")

    async def pause_or_destroy(self, cause: str) -> bool:
        """False if that has cost its files."""
        try:
            await self._pause(cause)
        except SandboxClosedError as error:
            await self._destroy(str(error).rstrip("."))
        except SandboxError as error:
            self._log("pause-failed", level=logging.ERROR, cause=str(error))
            await self._destroy(f"it could not be paused: {str(error).rstrip('.')}")
            return False
        return True

    async def _await_calls(self) -> None:
        if self._calls:
            self._no_calls.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._no_calls.wait(), _SECONDS_FOR_CALLS)

    def _next_limit(self) -> tuple[float, str]:
        stored = self.stored
        last_used = time.time() if self._users else stored.last_used
        is_met = self.state == "paused" and stored.at_deadline == "pause"
        return min(
            (last_used + (stored.idle or math.inf), "idle time"),
            (stored.created + (stored.lifetime or math.inf), "lifetime"),
            (stored.deadline if stored.deadline and not is_met else math.inf, "deadline"),
        )

    async def _pause(self, cause: str) -> bool:
        async with self._changing, contextlib.AsyncExitStack() as afterwards:
            self._is_pausing = True
            afterwards.callback(setattr, self, "_is_pausing", False)
            self._check_not_ended()
            if not (sandbox := self._sandbox):
                return False
            await self._await_calls()
            store, self._is_on_disk = self._keeper.store, True
            try:
                async with pausing.turn(self._keeper.saving):
                    self._is_saving = True
                    afterwards.callback(setattr, self, "_is_saving", False)
                    folder = store.make_folder(SANDBOXES, self.id)
                    has_memory = await pausing.save(sandbox, self.stored, folder)
                if self._users:  # or a successor would count a long call as idle time
                    self.touch()
                saved = store.size(self.id)
                deadline = self.stored.deadline if cause == STOPPING else None
                await self._write(durably=True, state="paused", deadline=deadline, saved=saved)
            except BaseException:
                await asyncio.to_thread(store.drop_contents, self.id)
                raise
            self.stored.state, self.stored.deadline, self.stored.saved = "paused", deadline, saved
            await self._close()
            if has_memory:  # they will run on with no handle, so the table's exit codes would be untrue
                self.processes = Processes()
            self._log("paused", cause=cause, memory=has_memory)
            return True

    async def _resume(self) -> None:
        async with self._changing:
            self._check_not_ended()
            if self._sandbox:
                return
            store, stored, settings = self._keeper.store, self.stored, self.settings
            limits = settings.policy.limits  # the named policy may have changed since it was paused
            stored.memory, stored.disk, stored.lifetime = limits.memory, limits.disk, limits.lifetime
            self._keeper.admit(self.owner, more := Holding(memory=stored.memory or math.inf))
            self.takes_memory = True
            try:
                await self._keeper.confirm(self.owner, more)
                self._sandbox, has_memory = await pausing.resume(
                    settings, stored, store.folder(SANDBOXES, self.id)
                )
                # From here on the saved copy is out of date, and must not come back after a crash.
                await self._write(durably=True, state="running")
            except BaseException:
                await self._close()
                raise
            stored.state, stored.saved = "running", 0
            stored.state_lost |= not has_memory
            self.has_moved |= stored.workdir != self._sandbox.workdir
            stored.backend, stored.workdir = settings.backend.name, self._sandbox.workdir
            self.touch()
            await asyncio.to_thread(store.drop_contents, self.id)
            self._log("resumed", memory=has_memory)

    async def _destroy(self, cause: str) -> None:
        if self._is_pausing and self._sandbox:
            await self._sandbox.close()  # the guest decides how long a pause takes
        async with self._changing:
            if self.state == "destroyed":
                return
            self.stored.state, self._cause = "destroyed", cause
            try:
                await self._close()
                if self._is_on_disk:
                    await asyncio.to_thread(self._keeper.store.remove, SANDBOXES, self.id)
            finally:
                await self._keeper.forget(self, cause)
                self.ended.set()
            self._log("destroyed", cause=cause)

    async def _close(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        self.live.clear()
        try:
            if sandbox:
                await sandbox.close()
        finally:
            self.takes_memory = False

    async def _write(self, *, durably: bool, **changes: object) -> None:
        if self.held:
            return
        self._is_on_disk = True
        fields = attrs.asdict(self.stored) | changes
        await asyncio.to_thread(self._keeper.store.write, SANDBOXES, fields, durably=durably)

    def _check_not_ended(self) -> None:
        if self.state == "destroyed":
            raise SandboxClosedError(f"The sandbox is gone: {self._cause}.")

    def _log(self, decision: str, *, level: int = logging.INFO, **facts: object) -> None:
        decisions.log(decision, level=level, owner=self.owner, sandbox=self.id, name=self.name, **facts)
