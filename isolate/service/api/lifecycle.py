"""Making, finding, copying and ending sandboxes, and the requests that belong to another call."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path
from typing import Any

from ...errors import SnapshotError, printable
from ..core import narrowing
from ..core.entry import Entry
from .calls import MOST_INPUT, Call, describe, operation

# A snapshot has headers besides the files that `limits.disk` counts.
_SNAPSHOT_SLACK = 256 << 20


class _TooLarge(SnapshotError):
    status = 413


def is_alive(entry: Entry) -> bool:
    return entry.state != "destroyed" and (entry._sandbox is None or entry._sandbox.alive)


def _record(entry: Entry) -> dict[str, Any]:
    """All that a handle needs."""
    return {
        **entry.record(),
        "disk": entry.stored.disk,
        "output": entry.policy.limits.output,
        "has_mounts": bool(entry.policy.mounts),
        "settings": entry.shown_policy(),
    }


async def _hold(call: Call, entry: Entry) -> None:
    try:
        await call.hold(_record(entry))
        await entry.ended.wait()
    finally:
        await entry.destroy("its client let go of it")


async def _receive_snapshot(call: Call, arguments: dict[str, Any], cleanup: contextlib.ExitStack) -> Path:
    """The file counts against the ceilings until `cleanup` removes it."""
    named = narrowing.pick(call.caller, call.service.policies, arguments)
    disk = narrowing.settings_of(named, arguments, trusted=call.caller.trusted).policy.limits.disk
    path, reserved = cleanup.enter_context(call.service.scratch_file()), 0
    with path.open("xb") as file:
        while piece := await call.exchange.read():
            if (size := file.tell() + len(piece)) > disk + _SNAPSHOT_SLACK:
                raise _TooLarge(
                    f"restore: the snapshot is larger than limits.disk, {disk} bytes. Raise that."
                )
            if size > reserved:
                more = max(size - reserved, reserved // 16)
                cleanup.enter_context(call.service.reserving(call.caller.name, more))
                reserved += more
            await asyncio.to_thread(file.write, piece)
    return path


async def create(
    call: Call,
    name: str | None,
    /,
    arguments: dict[str, Any] | None = None,
    idle: object = None,
    labels: object = None,
    snapshot_name: str = "the upload",
) -> dict[str, Any] | None:
    service, arguments = call.service, arguments or {}
    with contextlib.ExitStack() as cleanup:
        path = await _receive_snapshot(call, arguments, cleanup) if call.exchange.has_content else None
        try:
            entry = await service.create(
                call.caller, arguments, name=name, idle=idle, labels=labels, held=name is None, restore=path
            )
        except SnapshotError as error:
            raise SnapshotError(str(error).replace(str(path), printable(snapshot_name))) from None
    if name is not None:
        return _record(entry)
    await _hold(call, entry)
    return None


async def _create(
    call: Call,
    arguments: dict[str, Any] | None = None,
    idle: float | str | None = None,
    labels: dict[str, str] | None = None,
    snapshot_name: str = "the upload",
) -> dict[str, Any] | None:
    """Make a sandbox.

    `arguments` has `policy` (a name), `backend`, `image`, `preload`, and the fields of a policy file. Any
    content is a snapshot to start from, which errors call `snapshot_name`. PUT gives the sandbox of that
    name, made if need be. POST gives a part `held`, and destroys the sandbox when its connection ends.
    """
    return await create(call, None, arguments, idle, labels, snapshot_name)


async def _list(call: Call) -> list[dict[str, Any]]:
    """The caller's sandboxes."""
    return [entry.record() for entry in call.service.list(call.caller) if is_alive(entry)]


async def _find(call: Call) -> dict[str, Any]:
    """One sandbox, which stays paused if it is."""
    return _record(call.entry)


async def _destroy(call: Call) -> None:
    """End a sandbox."""
    await call.entry.destroy()


CREATE_NAMED = describe("create_named", _create, None, "in")
# By the number of parts after the root, and then by method.
ROUTES = (
    {"GET": describe("list", _list, None), "POST": describe("create", _create, None, "in")},
    {
        "GET": describe("find", _find, None),
        "PUT": CREATE_NAMED,
        "DELETE": describe("destroy", _destroy, None),
    },
)


@operation("check")
async def check(call: Call) -> None:
    """Only the reply, which has `alive: false` if the sandbox has died. This does not put off `idle`."""


@operation("pause")
async def pause(call: Call) -> None:
    """Put the sandbox on disk until its next use."""
    await call.entry.pause()


@operation("fork")
async def fork(call: Call, memory: bool) -> None:
    """Start a copy. The part `held` describes it, and it is destroyed when this reply's connection ends."""
    await _hold(call, await call.service.fork(call.entry, memory=memory, held=True))


@operation("call.input", flows="in")
async def give_input(this: Call, call: str) -> bool:
    """More input for a call that has said `ready`. No content ends it. The result says if more is wanted."""
    data, other = await this.exchange.read_all(MOST_INPUT), this.calls.running.get((this.entry.id, call))
    return bool(other and other.take_input and await other.take_input(data))


@operation("call.answer", flows="in")
async def give_answer(this: Call, call: str, ticket: int) -> None:
    """The answer to a part `tool`, encoded for the guest."""
    data = await this.exchange.read_all(this.most_data)
    if (other := this.calls.running.get((this.entry.id, call))) and other.take_answer:
        other.take_answer(ticket, data)


@operation("call.cancel")
async def cancel(this: Call, call: str) -> None:
    """End a call and wait for that. If it has yet to arrive, it will be refused."""
    call = call[:100]
    if (other := this.calls.running.get((this.entry.id, call))) and other is not this:
        other.exchange.stop()
        await other.ended.wait()
    this.calls.note(this.entry, call)
