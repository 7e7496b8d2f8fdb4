"""`RemoteSandbox` and `AsyncRemoteSandbox`: the methods of `Sandbox`, for one that a service holds."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any, Self

import attrs

from ...handles.changes import AsyncChanges, Changes
from ...handles.forward import AsyncForward, Forward
from ...policy import Policy
from ...policy.mount import StrPath
from ...session import ops
from ...session.changes.tracker import Found
from ...session.drivers.in_loop import run_async
from ...session.drivers.in_thread import run_blocking
from ...session.drivers.methods import awaitable, blocking, with_handle
from ...session.drivers.steps import Op
from ...verify.operation import verify as verify_sandbox
from ..protocol.operations import new_call_id
from .calls import from_afar, get, like
from .files import AsyncRemoteFiles, RemoteFileOperations, RemoteFiles
from .interpreter import AsyncRemoteInterpreter, RemoteCells, RemoteInterpreter
from .processes import AsyncRemoteSpawned, Process, RemoteSpawned
from .remote import Remote, first_part


@attrs.frozen
class RemoteMark:
    """A point in time, for `changes(since=...)`. The service keeps the latest ones, until a pause."""

    sandbox: str
    id: str


def _ask_to_spawn(remote: Remote, arguments: dict[str, Any]) -> Op[Process]:
    reply = yield from remote.start("spawn", {**arguments, "hold": True}, call=new_call_id())
    with remote.closed_if_gone():
        record, _ = yield from first_part(reply)
    remote.holds.add(reply)
    return Process(remote, record, reply)


def _processes(remote: Remote) -> Op[list[Process]]:
    return [Process(remote, record) for record in (yield from remote.call("processes", {}))]


def _ask_to_forward(remote: Remote, arguments: dict[str, Any]) -> Op[Any]:
    from .forwards import Forwarding

    port, host_port = arguments["port"], arguments.get("host_port", 0)
    ops.forward.check_ports(port, host_port)
    yield from remote.call("forward", {"port": port})
    return Forwarding(remote, ops.forward.listen(host_port), port)


def _mark(remote: Remote) -> Op[RemoteMark]:
    """This point in time, for `changes(since=...)`."""
    id = yield from remote.call("mark", {})
    return RemoteMark(remote.record["id"], id)


def _ask_for_changes(remote: Remote, arguments: dict[str, Any]) -> Op[ops.changes.Comparison]:
    since, ignore = arguments.get("since"), arguments.get("ignore", ())
    if not isinstance(since, RemoteMark | None):
        raise TypeError(f"since must come from mark(), not be a {type(since).__name__}")
    yield from remote.open()
    if since and since.sandbox != remote.record["id"]:
        raise ValueError("since: that mark is another sandbox's. Call mark() on this one.")
    asked = {"since": since and since.id, "ignore": [ignore] if isinstance(ignore, str) else list(ignore)}
    found = yield from remote.call("changes", asked)

    def diff(directory: str | None) -> Op[str]:
        return remote.call("changes.diff", {"changes": found["id"], "directory": directory})

    return ops.changes.Comparison(Found(found["added"], found["changed"], found["deleted"]), diff)


@functools.wraps(ops.snapshot.snapshot)
def _snapshot(remote: Remote, path: StrPath) -> Op[None]:
    return RemoteFileOperations(remote).snapshot(path)


def _fork(remote: Remote, memory: bool) -> Op[Remote]:
    opening = functools.partial(remote.start, "fork", {"memory": memory}, call=new_call_id())
    twin = Remote(remote.transport, opening, is_async=remote.is_async)
    twin.toolbox = remote.toolbox
    with remote.closed_if_gone():
        yield from twin.open()
    return twin


_run = from_afar("run", ops.run.run)
_exec = from_afar("exec", ops.commands.exec)
_shell = from_afar("shell", ops.commands.shell)
_reset = from_afar("reset", ops.run.reset)
_sync = from_afar("sync", ops.sync.sync)
_describe = from_afar("describe", ops.describe.describe)
_verify = from_afar("verify", verify_sandbox)
_restrict = from_afar("restrict", ops.restrict.restrict)
_install = from_afar("install", ops.install.install)
_spawn = like(ops.spawn.spawn, _ask_to_spawn)
_forward = like(ops.forward.forward, _ask_to_forward)
_interpreter = like(ops.interpreter.interpreter, RemoteCells.start)
_changes = like(ops.changes.changes, _ask_for_changes)


class _Base:
    def __init__(self, core: Remote) -> None:
        self._core = core

    @property
    def id(self) -> str:
        """What the service calls it. It stays the same over a pause."""
        return str(self._core.record["id"])

    @property
    def name(self) -> str | None:
        """The name under which any client finds it."""
        name: str | None = self._core.record["name"]
        return name

    @property
    def backend(self) -> str:
        """The backend's name."""
        return str(self._core.record["backend"])

    @property
    def policy(self) -> Policy:
        """Its policy, without the values of secrets, or the host's paths if the client is not its owner."""
        return self._core.policy

    @property
    def workdir(self) -> str:
        """Where code starts, as a path in the sandbox. Where a resume moves it, this follows at that call."""
        return str(self._core.record["workdir"])

    def __repr__(self) -> str:
        record = self._core._record
        what = f"{record['name'] or record['id']} on {record['backend']}" if record else "not yet open"
        return f"<{type(self).__name__} {what}{'' if self._core.alive else ', closed'}>"


class RemoteSandbox(_Base):
    """What `Client` gives: the methods of `Sandbox`, and `pause`, `destroy` and `processes`."""

    run = blocking(_run)
    get = blocking(get)
    exec = blocking(_exec)
    shell = blocking(_shell)
    reset = blocking(_reset)
    sync = blocking(_sync)
    describe = blocking(_describe)
    verify = blocking(_verify)
    restrict = blocking(_restrict)
    install = blocking(_install)
    spawn = blocking(with_handle(_spawn, RemoteSpawned))
    forward = blocking(with_handle(_forward, Forward))
    interpreter = blocking(with_handle(_interpreter, RemoteInterpreter))
    mark = blocking(_mark)
    changes = blocking(with_handle(_changes, Changes, lambda _, found: Changes._of(found)))
    snapshot = blocking(_snapshot)
    pause = blocking(Remote.pause)
    destroy = blocking(Remote.destroy)
    close = blocking(Remote.close)

    def fork(self, *, memory: bool) -> Self:
        """Start an independent copy, as `Sandbox.fork` does. It has no name, so it belongs to its handle."""
        return type(self)(run_blocking(_fork(self._core, memory)))

    def processes(self) -> list[RemoteSpawned]:
        """What any client has spawned and not closed, oldest first, each with its recent output."""
        return list(map(RemoteSpawned, run_blocking(_processes(self._core))))

    @property
    def alive(self) -> bool:
        """True until this handle is closed or the sandbox is destroyed. It asks the service."""
        return run_blocking(self._core.refresh())

    @property
    def files(self) -> RemoteFiles:
        """The operations on its files."""
        return RemoteFiles(RemoteFileOperations(self._core))

    def __enter__(self) -> Self:
        run_blocking(self._core.open())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncRemoteSandbox(_Base):
    """What `AsyncClient` gives. It is opened by `await`, by `async with`, or by its first use."""

    run = awaitable(_run)
    get = awaitable(get)
    exec = awaitable(_exec)
    shell = awaitable(_shell)
    reset = awaitable(_reset)
    sync = awaitable(_sync)
    describe = awaitable(_describe)
    verify = awaitable(_verify)
    restrict = awaitable(_restrict)
    install = awaitable(_install)
    spawn = awaitable(with_handle(_spawn, AsyncRemoteSpawned))
    forward = awaitable(with_handle(_forward, AsyncForward))
    interpreter = awaitable(with_handle(_interpreter, AsyncRemoteInterpreter))
    mark = awaitable(_mark)
    changes = awaitable(with_handle(_changes, AsyncChanges, lambda _, found: AsyncChanges._of(found)))
    snapshot = awaitable(_snapshot)
    pause = awaitable(Remote.pause)
    destroy = awaitable(Remote.destroy)
    close = awaitable(Remote.close)

    async def fork(self, *, memory: bool) -> Self:
        """Start an independent copy, as `RemoteSandbox.fork` does."""
        return type(self)(await run_async(_fork(self._core, memory)))

    async def processes(self) -> list[AsyncRemoteSpawned]:
        """What any client has spawned and not closed, as `RemoteSandbox.processes` gives it."""
        return list(map(AsyncRemoteSpawned, await run_async(_processes(self._core))))

    @property
    def alive(self) -> bool:
        """True until this handle is closed, or a call finds the sandbox destroyed."""
        return self._core.alive

    @property
    def files(self) -> AsyncRemoteFiles:
        """The operations on its files."""
        return AsyncRemoteFiles(RemoteFileOperations(self._core))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await run_async(self._core.open())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
