"""What this face keeps of a sandbox, and how one is woken and made ready."""

from __future__ import annotations

import asyncio
import contextlib
import math
import posixpath
import secrets
import shutil
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, TypedDict

import attrs

from ...errors import SandboxNotFoundError, printable
from ...handles.interpreter import AsyncInterpreter
from ...handles.sandbox import AsyncSandbox
from ...handles.spawned import AsyncSpawned
from ..core import tasks
from ..core.callers import Caller
from ..core.entry import Entry
from ..core.refusal import Refusal
from ..core.service import Service
from ..core.store import MEMORY, SANDBOXES
from . import helper
from .policies import HOME, USER, identity

# In an entry's `notes` and `live`.
KEY = "e2b"
USUAL_TIMEOUT = 300
_SECONDS_TO_BE_READY = 300
_MOST_SAMPLES = 720


class Context(TypedDict):
    """`interpreter` is the guest agent's id for it, once it has been started."""

    language: str
    cwd: str
    count: int
    interpreter: str | None
    was_lost: bool


class Notes(TypedDict):
    """Stored in the sandbox's record, under the record's version.

    Attributes:
        token: For commands, files and code.
        traffic_token: For previews that are not public, and for the list of contexts.
        network: As the client gave it.
        keeps_memory: Whether its next resume may use the memory that a pause saved.
        is_started: Whether the template's start command has been run in the present memory.
    """

    template: str
    token: str
    traffic_token: str
    timeout: int
    auto_pause: bool
    auto_pause_memory: bool
    auto_resume: bool
    has_internet: bool
    network: dict[str, Any]
    keeps_memory: bool
    start: str
    ready: str
    is_started: bool
    contexts: dict[str, Context]


@attrs.define
class Live:
    """What ends with the present `AsyncSandbox`."""

    preparing: asyncio.Lock = attrs.Factory(asyncio.Lock)
    starting_context: asyncio.Lock = attrs.Factory(asyncio.Lock)
    interpreters: dict[str, AsyncInterpreter] = attrs.Factory(dict)
    watchers: dict[str, tuple[AsyncSpawned, asyncio.Lock] | None] = attrs.Factory(dict)
    samples: deque[dict[str, Any]] = attrs.Factory(lambda: deque(maxlen=_MOST_SAMPLES))
    connections: int = 0


def notes_of(entry: Entry) -> Notes:
    notes: Notes = entry.notes[KEY]
    return notes


def live_of(entry: Entry) -> Live:
    live: Live = entry.live.get(KEY) or entry.live.setdefault(KEY, Live())
    return live


def new_token() -> str:
    return secrets.token_hex(32)


def forget_memory(notes: Notes) -> None:
    notes["is_started"] = False
    for context in notes["contexts"].values():
        context["was_lost"] |= context["interpreter"] is not None
        context["interpreter"] = None


async def find(service: Service, caller: Caller, id: str) -> Entry:
    entry = await service.find(caller, id)
    if KEY not in entry.notes:
        raise SandboxNotFoundError(
            f"The sandbox {id!r} was not made through E2B's API. Use isolate's Client."
        )
    return entry


def is_paused(entry: Entry) -> bool:
    """From its deadline on, if that pauses it. One that was paused only for a restart counts as running."""
    if entry.state == "paused":
        return (entry.deadline or 0) <= time.time()
    return notes_of(entry)["auto_pause"] and (entry.deadline or math.inf) <= time.time()


async def set_timeout(entry: Entry, seconds: float) -> None:
    notes = notes_of(entry)
    notes["keeps_memory"] = notes["auto_pause_memory"] or not notes["auto_pause"]
    await entry.set_deadline(seconds, "pause" if notes["auto_pause"] else "destroy")


async def wake(service: Service, entry: Entry, seconds: float, *, memory: bool = True) -> None:
    if entry.state == "running" and is_paused(entry):
        await entry.pause("deadline")  # it is due, or under way
    if not (memory and notes_of(entry)["keeps_memory"]):
        await asyncio.to_thread(shutil.rmtree, service.store.folder(SANDBOXES, entry.id) / MEMORY, True)
    if is_paused(entry):
        entry.stored.deadline = None  # it has been met
    await entry.resume()
    await set_timeout(entry, seconds)


@contextlib.asynccontextmanager
async def using(entry: Entry, *, stream: bool = False) -> AsyncIterator[AsyncSandbox]:
    """`Entry.use`, once the template's start command has made it ready."""
    async with entry.use(stream=stream) as sandbox:
        notes = notes_of(entry)
        if entry.take_state_lost():
            forget_memory(notes)
        if not notes["is_started"]:
            await tasks.finish(_start_once(entry, sandbox))  # or a client that left would have it run twice
        yield sandbox


async def _start_once(entry: Entry, sandbox: AsyncSandbox) -> None:
    async with live_of(entry).preparing:
        if not (notes := notes_of(entry))["is_started"]:
            await start(entry, sandbox, notes["start"], notes["ready"])
            notes["is_started"] = True


async def start(entry: Entry, sandbox: AsyncSandbox, command: str, ready: str) -> None:
    policy = sandbox.policy
    if policy.allow_root and not policy.as_built and policy.env.get("HOME") == HOME:
        with contextlib.suppress(FileNotFoundError):  # the code has removed them, which must not lock it out
            await helper.ask(sandbox, "root", "name_the_user", HOME)
    process = await entry.spawn(in_shell(command), tag="start") if command else None
    if process:
        await process.handle.stdin.close()
    deadline = time.monotonic() + _SECONDS_TO_BE_READY
    while ready:
        result = await sandbox.exec(in_shell(ready), timeout=max(1, deadline - time.monotonic()))
        if process and process.returncode:
            with process.stderr.reader() as output:
                raise _not_ready(f"start command ended with {process.returncode}", output.take())
        if result.ok:
            return
        if time.monotonic() > deadline:
            raise _not_ready(f"ready command still fails after {_SECONDS_TO_BE_READY} s", result.stderr_bytes)
        await asyncio.sleep(0.2)


def _not_ready(cause: str, output: bytes) -> Refusal:
    return Refusal(422, f"The template's {cause}. {printable(output[-1000:].decode(errors='replace'))}")


def in_shell(command: str) -> list[str]:
    return ["/bin/bash", "-l", "-c", command]


@attrs.frozen
class Access:
    """A sandbox, and the user that a request acts as. None is the sandbox's usual one."""

    entry: Entry
    user: str | None

    @classmethod
    def of(cls, entry: Entry, name: str) -> Access:
        return cls(entry, None if not name or (name == USER and not entry.policy.as_built) else name)

    def path(self, text: str) -> str:
        """As in E2B, a path is relative to the user's home."""
        if "\0" in text:
            raise Refusal(400, "A path cannot hold a NUL.")
        variables = identity(self.user) if self.user else self.entry.policy.env
        home = variables.get("HOME", self.entry.workdir)
        relative = text[1:].lstrip("/") if text == "~" or text.startswith("~/") else text
        return posixpath.normpath(posixpath.join(home, relative))
