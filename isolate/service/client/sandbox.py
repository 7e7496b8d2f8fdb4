"""`RemoteSandbox` and `AsyncRemoteSandbox`: the methods of `Sandbox`, for one that a service holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import attrs

from ...handles.changes import AsyncChanges, Changes
from ...handles.forward import AsyncForward, Forward
from ...policy import Policy
from ...policy.mount import StrPath
from ...session import ops
from ...session.changes.tracker import Found
from ...session.drivers.in_loop import run_async
from ...session.drivers.in_thread import run_blocking
from ...session.drivers.methods import awaitable, blocking
from ...session.drivers.steps import Op
from ...verify.operation import verify as verify_sandbox
from ..protocol.operations import Method, new_call_id
from .calls import from_afar, get
from .files import AsyncRemoteFiles, RemoteFileOperations, RemoteFiles
from .interpreter import AsyncRemoteInterpreter, RemoteCells, RemoteInterpreter
from .processes import AsyncRemoteSpawned, Process, RemoteSpawned
from .remote import Remote, first_part

P = ParamSpec("P")
T = TypeVar("T")
Handle = TypeVar("Handle")


@attrs.frozen
class RemoteMark:
    """A point in time, for `changes(since=...)`. The service keeps the latest ones, until a pause."""

    sandbox: str
    id: str


def _like(
    operation: Callable[Concatenate[Any, P], Op[Any]],
    work: Callable[[Remote, dict[str, Any]], Op[T]],
    handle: Callable[[T], Handle],
) -> Callable[Concatenate[Remote, P], Op[Handle]]:
    """`work` with the arguments and documentation of an embedded operation, and a handle for its result."""
    method = Method(operation)

    def finish(steps: Op[T]) -> Op[Handle]:
        return handle((yield from steps))

    @functools.wraps(operation)
    def wrapped(remote: Remote, /, *arguments: P.args, **keywords: P.kwargs) -> Op[Handle]:
        operation(None, *arguments, **keywords)  # it checks the arguments' names, and runs nothing
        return finish(work(remote, method.by_name(arguments, keywords)))

    name = getattr(handle, "__self__", handle).__name__
    wrapped.__annotations__ = {**operation.__annotations__, "return": name}
    return wrapped


def _spawn(remote: Remote, arguments: dict[str, Any]) -> Op[Process]:
    reply = yield from remote.start("spawn", {**arguments, "hold": True}, call=new_call_id())
    with remote.closed_if_gone():
        record, _ = yield from first_part(reply)
    remote.holds.add(reply)
    return Process(remote, record, reply)


def _processes(remote: Remote) -> Op[list[Process]]:
    return [Process(remote, record) for record in (yield from remote.call("processes", {}))]


def _forward(remote: Remote, arguments: dict[str, Any]) -> Op[Any]:
    from .forwards import Forwarding

    port, host_port = arguments["port"], arguments.get("host_port", 0)
    ops.forward.check_ports(port, host_port)
    yield from remote.call("forward", {"port": port})
    return Forwarding(remote, ops.forward.listen(host_port), port)


def _mark(remote: Remote) -> Op[RemoteMark]:
    """This point in time, for `changes(since=...)`."""
    id = yield from remote.call("mark", {})
    return RemoteMark(remote.record["id"], id)


def _changes(remote: Remote, arguments: dict[str, Any]) -> Op[ops.changes.Comparison]:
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

    run = blocking(from_afar("run", ops.run.run))
    get = blocking(get)
    exec = blocking(from_afar("exec", ops.commands.exec))
    shell = blocking(from_afar("shell", ops.commands.shell))
    reset = blocking(from_afar("reset", ops.run.reset))
    sync = blocking(from_afar("sync", ops.sync.sync))
    describe = blocking(from_afar("describe", ops.describe.describe))
    verify = blocking(from_afar("verify", verify_sandbox))
    restrict = blocking(from_afar("restrict", ops.restrict.restrict))
    install = blocking(from_afar("install", ops.install.install))
    spawn = blocking(_like(ops.spawn.spawn, _spawn, RemoteSpawned))
    forward = blocking(_like(ops.forward.forward, _forward, Forward))
    interpreter = blocking(_like(ops.interpreter.interpreter, RemoteCells.start, RemoteInterpreter))
    mark = blocking(_mark)
    changes = blocking(_like(ops.changes.changes, _changes, Changes._of))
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

    run = awaitable(from_afar("run", ops.run.run))
    get = awaitable(get)
    exec = awaitable(from_afar("exec", ops.commands.exec))
    shell = awaitable(from_afar("shell", ops.commands.shell))
    reset = awaitable(from_afar("reset", ops.run.reset))
    sync = awaitable(from_afar("sync", ops.sync.sync))
    describe = awaitable(from_afar("describe", ops.describe.describe))
    verify = awaitable(from_afar("verify", verify_sandbox))
    restrict = awaitable(from_afar("restrict", ops.restrict.restrict))
    install = awaitable(from_afar("install", ops.install.install))
    spawn = awaitable(_like(ops.spawn.spawn, _spawn, AsyncRemoteSpawned))
    forward = awaitable(_like(ops.forward.forward, _forward, AsyncForward))
    interpreter = awaitable(_like(ops.interpreter.interpreter, RemoteCells.start, AsyncRemoteInterpreter))
    mark = awaitable(_mark)
    changes = awaitable(_like(ops.changes.changes, _changes, AsyncChanges._of))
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
