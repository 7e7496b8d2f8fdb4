"""Directories, entries and watches: E2B's `filesystem.Filesystem`."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

from ...errors import SandboxClosedError
from ...handles.sandbox import AsyncSandbox
from ...handles.spawned import AsyncSpawned
from ..core.refusal import Refusal
from . import helper
from .exchange import Handler
from .fields import Fields
from .rpc import Stream, streaming, unary
from .sandboxes import Access, Live, live_of, using

_MOST_WATCHERS = 32
_SECONDS_TO_ANSWER = 60


async def _ask(access: Access, task: str, *arguments: object) -> Any:
    async with using(access.entry) as sandbox:
        return await helper.ask(sandbox, access.user, task, *arguments)


async def stat(access: Access, request: Fields) -> object:
    return {"entry": await _ask(access, "describe", access.path(request.get("path", "")))}


async def list_directory(access: Access, request: Fields) -> object:
    path, depth = access.path(request.get("path", "")), min(request.get("depth", 1), 256)
    return {"entries": await _ask(access, "list_directory", path, depth)}


async def make_directory(access: Access, request: Fields) -> object:
    return {"entry": await _ask(access, "make_directory", access.path(request.need("path")))}


async def move(access: Access, request: Fields) -> object:
    paths = (access.path(request.need(name)) for name in ("source", "destination"))
    return {"entry": await _ask(access, "move", *paths)}


async def remove(access: Access, request: Fields) -> object:
    async with using(access.entry) as sandbox:
        with contextlib.suppress(FileNotFoundError):
            await sandbox.files.remove(access.path(request.need("path")), recursive=True, user=access.user)
    return {}


async def _events(sandbox: AsyncSandbox, watcher: AsyncSpawned, timeout: float | None) -> list[object]:
    line = await watcher.stdout.readline(timeout=timeout)
    if not sandbox.alive:
        raise SandboxClosedError("It ended or was paused during the watch.")
    events = helper.answer_in(line)
    return events if isinstance(events, list) else []


async def _close(live: Live, id: str) -> None:
    if found := live.watchers.pop(id, None):
        with contextlib.suppress(SandboxClosedError):
            await found[0].close()


@contextlib.asynccontextmanager
async def _watching(
    access: Access, request: Fields, sandbox: AsyncSandbox, *, is_polled: bool
) -> AsyncIterator[tuple[str, AsyncSpawned]]:
    """One that is polled goes on afterwards, unless this fails."""
    live, id = live_of(access.entry), secrets.token_hex(10)
    path = access.path(request.get("path", ""))
    options = request.get("recursive", False), request.get("includeEntry", False), is_polled
    if len(live.watchers) >= _MOST_WATCHERS:
        raise Refusal(429, f"The sandbox has {_MOST_WATCHERS} watchers. Stop one first.")
    live.watchers[id], goes_on = None, False
    try:
        watcher = await helper.start(sandbox, access.user, "watch", path, *options)
        live.watchers[id] = watcher, asyncio.Lock()
        await _events(sandbox, watcher, _SECONDS_TO_ANSWER)
        yield id, watcher
        goes_on = is_polled
    finally:
        if not goes_on:
            await _close(live, id)


async def watch(access: Access, request: Fields, stream: Stream) -> None:
    async with (
        using(access.entry, stream=True) as sandbox,
        _watching(access, request, sandbox, is_polled=False) as (_, watcher),
    ):
        await stream.send({"start": {}})
        while True:
            for event in await _events(sandbox, watcher, None):
                await stream.send({"filesystem": event})


async def create_watcher(access: Access, request: Fields) -> object:
    async with using(access.entry) as sandbox, _watching(access, request, sandbox, is_polled=True) as (id, _):
        return {"watcherId": id}


def _watcher(access: Access, request: Fields) -> tuple[AsyncSpawned, asyncio.Lock]:
    if not (found := live_of(access.entry).watchers.get(request.need("watcherId"))):
        raise Refusal(404, "There is no such watcher. It was stopped, or the sandbox was paused.")
    return found


async def get_events(access: Access, request: Fields) -> object:
    async with using(access.entry) as sandbox:
        watcher, turn = _watcher(access, request)
        try:
            async with turn:
                with contextlib.suppress(BrokenPipeError):  # its last line tells why
                    await watcher.stdin.write(b"?", timeout=_SECONDS_TO_ANSWER)
                return {"events": await _events(sandbox, watcher, _SECONDS_TO_ANSWER)}
        except OSError:
            await _close(live_of(access.entry), request.need("watcherId"))
            raise


async def remove_watcher(access: Access, request: Fields) -> object:
    async with using(access.entry):
        _watcher(access, request)
        await _close(live_of(access.entry), request.need("watcherId"))
    return {}


METHODS: dict[str, Handler] = {
    "Stat": unary(stat),
    "ListDir": unary(list_directory),
    "MakeDir": unary(make_directory),
    "Move": unary(move),
    "Remove": unary(remove),
    "WatchDir": streaming(watch, {"keepalive": {}}),
    "CreateWatcher": unary(create_watcher),
    "GetWatcherEvents": unary(get_events),
    "RemoveWatcher": unary(remove_watcher),
}
