"""Files, trees and snapshots, streamed between the client and the guest. A tree is never unpacked here."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from typing import Any

from ...handles.files import FileOperations, User
from ...host.paths import cache_directory
from ...session import ops
from ...session.calls import call as guest
from ...session.calls.exchange import Feed
from ...session.drivers.in_loop import run_async
from ...session.drivers.steps import Notify, Op
from ...session.files import transfer
from ...session.files.mounted import Mounted
from ...session.ops.arguments import guest_user
from ...shared import frames
from ...shared.messages import FileTask
from ...snapshots.archive import explained
from ..core.refusal import Refusal
from .calls import Call, operation
from .exchange import Exchange


class _Body(Feed):
    """The request's content as a call's stdin. No thread waits for it, so a slow client holds up nobody."""

    def __init__(self, exchange: Exchange, *, is_framed: bool) -> None:
        super().__init__(iter(()), blocks=False)
        self._exchange, self._is_framed = exchange, is_framed

    def pass_on(self, call: guest.Call) -> Op[None]:
        data: bytes = yield Notify(lambda _: self._exchange.read(), None)
        for at in range(0, len(data), frames.MAX_DATA):
            piece = data[at : at + frames.MAX_DATA]
            call.write(piece if self._is_framed else frames.pack(frames.DATA, payload=piece))
        if not data:
            self.done = True
            if not self._is_framed:
                call.write(frames.pack(frames.END))
            call.write(b"")


class _Streaming(FileOperations):
    def send(self, task: FileTask, user: User, exchange: Exchange) -> Op[None]:
        def pass_on(data: bytes) -> Op[None]:
            yield Notify(exchange.send_content, data)

        yield from self._request(task, user, reader=pass_on)

    def receive(self, task: FileTask, user: User, body: _Body) -> Op[Any]:
        running, name = (yield from self._session.running()), guest_user(self._plan.policy, user)
        answer = yield from transfer.request(running, task, user=name, feed=body)
        yield from running.after_call()
        return transfer.checked_names(running, answer) if task["action"] == "unpack" else None


@contextlib.asynccontextmanager
async def _files(call: Call, *, takes_content: bool = False) -> AsyncIterator[_Streaming]:
    if takes_content and not call.exchange.has_content:  # or a mistake would empty the file
        raise Refusal(
            415, "Send a line of arguments and then the content, with the type that /openapi.json names."
        )
    async with call.entry.use() as sandbox:
        yield _Streaming(sandbox._core)


@operation("files.read", flows="out")
async def read(call: Call, path: str, max_bytes: int | None = None, user: User = None) -> None:
    """A regular file's content."""
    async with _files(call) as files:
        task: FileTask = {
            "action": "read",
            "path": files._absolute(path),
            "max_bytes": files._limit(max_bytes),
        }
        await run_async(files.send(task, user, call.exchange))


@operation("files.write", flows="in")
async def write(call: Call, path: str, user: User = None) -> None:
    """Write a regular file whole or not at all, making its directories."""
    async with _files(call, takes_content=True) as files:
        files._check_shown(inside := files._absolute(path))
        task: FileTask = {"action": "write", "path": inside, "spare": files._plan.tmp}
        await run_async(files.receive(task, user, _Body(call.exchange, is_framed=False)))


@operation("files.pack", flows="out")
async def pack(
    call: Call, path: str, skipped: list[str] | None = None, drafts: str = "/", user: User = None
) -> None:
    """A file or tree, in the frames of isolate/shared/trees.py. They are the guest's, and unchecked."""
    async with _files(call) as files:
        task: FileTask = {
            "action": "pack",
            "path": files._absolute(path),
            "hidden": transfer.hidden_paths(files._plan),
            "skipped": skipped or [],
            "drafts": drafts,
        }
        await run_async(files.send(task, user, call.exchange))


@operation("files.unpack", flows="in")
async def unpack(call: Call, path: str, file_path: str | None = None, user: User = None) -> list[str]:
    """Write such frames to `path`, or to `file_path` if they are one file. It gives what was left out."""
    async with _files(call, takes_content=True) as files:
        task: FileTask = {
            "action": "unpack",
            "path": files._absolute(path),
            "file_path": files._absolute(file_path or path),
            "spare": files._plan.tmp,
        }
        return list(await run_async(files.receive(task, user, _Body(call.exchange, is_framed=True))))


@operation("files.mounted")
async def mounted(call: Call) -> list[Any]:
    """What the mounts show of the host, for the local client, which shares it. Others get nothing."""
    async with _files(call) as files:
        return list(Mounted.of(files._plan)) if call.caller.trusted else []


@operation("snapshot", flows="out")
async def snapshot(call: Call) -> None:
    """A snapshot of the sandbox's files, from which another can start."""
    with contextlib.ExitStack() as cleanup:
        async with call.entry.use() as sandbox:
            cleanup.enter_context(call.service.reserving(call.entry.owner, sandbox.policy.limits.disk))
            with explained("snapshot: the service's copy"):
                # Not in /tmp, which may be held in memory.
                file = cleanup.enter_context(tempfile.TemporaryFile(dir=cache_directory()))
                await run_async(ops.snapshot.save(sandbox._core, file))
                file.seek(0)
        while data := await asyncio.to_thread(file.read, frames.MAX_DATA):
            await call.exchange.send_content(data)
