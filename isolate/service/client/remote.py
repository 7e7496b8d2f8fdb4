"""The client's end of one sandbox: opening it, calling its operations, and letting it go."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ...errors import SandboxClosedError, SandboxError, SandboxNotFoundError
from ...policy import Policy
from ...session.calls.tools import Toolbox
from ...session.drivers.in_thread import run_blocking
from ...session.drivers.steps import Op, OpLock
from ..arguments import decode_policy
from ..protocol.failures import ConnectionLost
from ..protocol.operations import new_call_id
from ..protocol.streams import Body

if TYPE_CHECKING:
    from .transport import Reply, Transport

# For each kind of part before a reply's last, what takes it. Raw bytes are "content".
Readers = Mapping[str, Callable[[Any], Op[None]]]


class Remote:
    """`opening` makes the request that creates or finds it. That stays open if the sandbox is this one's."""

    toolbox: Toolbox | None = None

    def __init__(self, transport: Transport, opening: Callable[[], Op[Reply]], *, is_async: bool) -> None:
        self.transport, self.is_async = transport, is_async
        self.forwards: set[Callable[[], Op[None]]] = set()  # what closes each
        self.holds: weakref.WeakSet[Reply] = weakref.WeakSet()
        self.alive = True
        self.earlier_workdirs: list[str] = []
        self._opening = opening
        self._lock = OpLock()
        self._record: dict[str, Any] = {}
        self._hold: Reply | None = None
        self._closed = False
        self._pid = os.getpid()

    @property
    def record(self) -> dict[str, Any]:
        if not self._record:
            raise SandboxError("The sandbox is not open yet. Await it, or use `async with`.")
        return self._record

    @functools.cached_property
    def policy(self) -> Policy:
        return decode_policy(self.record["settings"])

    def open(self) -> Op[None]:
        if self._closed:
            raise SandboxClosedError("The sandbox is closed.")
        if self._record:
            return
        yield from self._lock.acquire()
        try:
            if not self._record:
                yield from self._open()
        finally:
            self._lock.release()

    def _open(self) -> Op[None]:
        reply = yield from self._opening()
        record, is_held = yield from first_part(reply)
        self._record = record
        if self.toolbox:
            self.toolbox = Toolbox(self.toolbox.functions, record["output"], self.toolbox.loop)
        if is_held:
            self._hold = reply
            self.holds.add(reply)
            self._finalizer = weakref.finalize(self, _on_collected, reply, record["id"], self._pid)
            self._finalizer.atexit = False
        self.transport.handles.add(self)

    def start(
        self,
        name: str,
        arguments: dict[str, Any],
        content: Body | None = None,
        *,
        call: str | None = None,
        is_async: bool | None = None,
    ) -> Op[Reply]:
        yield from self.open()
        driver = self.is_async if is_async is None else is_async
        path = f"/{self._record['id']}/{name}"
        return (yield from self.transport.send("POST", path, arguments, content, is_async=driver, call=call))

    def call(
        self,
        name: str,
        arguments: dict[str, Any],
        content: Body | None = None,
        *,
        readers: Readers | None = None,
        call: str | None = None,
        is_async: bool | None = None,
    ) -> Op[Any]:
        """Carry an operation out. If the caller leaves with an exception, it is stopped first."""
        call, reply = call or new_call_id(), None
        try:
            reply = yield from self.start(name, arguments, content, call=call, is_async=is_async)
            while isinstance(part := (yield from reply.next()), bytes) or "result" not in part:
                for kind, value in ({"content": part} if isinstance(part, bytes) else part).items():
                    if readers and kind in readers:
                        yield from readers[kind](value)
        except GeneratorExit:
            raise
        except BaseException as error:
            if reply:
                reply.close()
                self._take_news(reply)
            is_over = reply.is_answered if reply else isinstance(error, Exception)
            if not is_over and not isinstance(error, ConnectionLost):
                yield from self.cancel(call, is_async)
            with self.closed_if_gone() if is_over else contextlib.nullcontext():
                raise
        finally:
            if reply:
                reply.close()
        self._take_news(reply)
        return part["result"]

    def _take_news(self, reply: Reply) -> None:
        self.alive &= reply.is_alive
        if reply.workdir and reply.workdir != self._record["workdir"]:
            self.earlier_workdirs.append(self._record["workdir"])
            self._record["workdir"] = reply.workdir

    @contextlib.contextmanager
    def closed_if_gone(self) -> Iterator[None]:
        """To a handle that has had its sandbox, one that is not found has been closed."""
        try:
            yield
        except SandboxNotFoundError as error:
            if not self._record:
                raise
            self.alive = False
            raise SandboxClosedError(str(error)) from None

    def cancel(self, call: str, is_async: bool | None) -> Op[None]:
        """Closing its connection is enough to end a call. This waits until it has ended."""
        with contextlib.suppress(SandboxError):
            yield from result(self.start("call.cancel", {"call": call}, is_async=is_async))

    def refresh(self) -> Op[bool]:
        if self.alive:
            with contextlib.suppress(SandboxClosedError):
                yield from self.call("check", {})
        return self.alive

    def pause(self) -> Op[None]:
        """Put it on disk until its next use: with its memory if the backend can, or else with its files."""
        yield from self.call("pause", {})

    def destroy(self) -> Op[None]:
        """End the sandbox, for every client. Calling this again does nothing."""
        if self._closed and not self._record:
            return
        if not self._record:
            yield from self.open()
        try:
            if not (self._hold and self._closed):
                with contextlib.suppress(SandboxNotFoundError, SandboxClosedError):
                    path = f"/{self._record['id']}"
                    yield from result(self.transport.send("DELETE", path, is_async=self.is_async))
        except GeneratorExit:
            raise
        except BaseException:
            if self._hold:
                yield from self._let_go()
            raise
        yield from self._let_go()

    def close(self) -> Op[None]:
        """Let go of it. One that this handle made without a name is destroyed."""
        if self._hold and self._pid == os.getpid() and not self._closed:
            # If the service is out of reach, it destroys the sandbox once the connection has ended.
            with contextlib.suppress(SandboxError):
                yield from self.destroy()
        yield from self._let_go()

    def _let_go(self) -> Op[None]:
        self._closed, self.alive = True, False
        if self._hold:
            self._finalizer.detach()
        for hold in tuple(self.holds):
            hold.close()
        for close in tuple(self.forwards) if self._pid == os.getpid() else ():
            yield from close()

    def ask(self, name: str, arguments: dict[str, Any], content: Body | None = None) -> Any:
        """For a thread of our own, whichever driver the handle has."""
        return run_blocking(self.call(name, arguments, content, is_async=False))


def first_part(reply: Reply) -> Op[tuple[Any, bool]]:
    """The result, and whether the service holds it while the reply is open. If not, that is closed."""
    try:
        while isinstance(part := (yield from reply.next()), bytes) or not part.keys() & {"result", "held"}:
            pass
    except BaseException:
        reply.close()
        raise
    if "held" in part:
        return part["held"], True
    reply.close()
    return part["result"], False


def result(request: Op[Reply]) -> Op[Any]:
    return (yield from first_part((yield from request)))[0]


def _on_collected(hold: Reply, id: str, pid: int) -> None:
    hold.close()
    if pid == os.getpid():
        warnings.warn(f"Sandbox {id} was never closed.", ResourceWarning, stacklevel=1)
