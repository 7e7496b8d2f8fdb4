"""A remote method from an embedded one. Its callbacks, stdin and tools stay here."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

from ...errors import ProtocolError, SandboxError
from ...session import ops
from ...session.calls.stdin import FileFeed
from ...session.calls.tools import Toolbox, ToolRunner
from ...session.drivers.in_loop import run_async
from ...session.drivers.reactor import reactor
from ...session.drivers.steps import Notify, Op, offload
from ...session.ops.arguments import FROM_POLICY, Timeout, encoded_data, source_text
from ...shared import Violation, plain
from ...shared.constants import MAX_IN_FLIGHT
from ..protocol.operations import Method, new_call_id
from .remote import Remote

P = ParamSpec("P")
T = TypeVar("T")

# More input than this follows the request in pieces, as a file's does.
_LONGEST_INPUT = 1 << 18
_LONGEST_PLAIN = 4 << 20
_RUNS_PYTHON, _RESETS = ("run", "interpreter.run", "get"), ("reset", "interpreter.reset")


def like(
    operation: Callable[Concatenate[Any, P], Op[Any]], work: Callable[[Any, dict[str, Any]], Op[T]]
) -> Callable[Concatenate[Any, P], Op[T]]:
    """`work`, which takes its arguments by name, with an embedded operation's signature and documentation."""
    method = Method(operation)

    @functools.wraps(operation)
    def wrapped(core: Any, /, *arguments: P.args, **keywords: P.kwargs) -> Op[T]:
        operation(None, *arguments, **keywords)  # it checks the arguments' names, and runs nothing
        return work(core, method.by_name(arguments, keywords))

    return wrapped


def from_afar(
    name: str, operation: Callable[Concatenate[Any, P], Op[T]]
) -> Callable[Concatenate[Any, P], Op[T]]:
    """The operation of that name on the service."""
    callbacks = Method(operation).callbacks

    def work(core: Any, arguments: dict[str, Any]) -> Op[T]:
        remote, fixed = _target(core)
        return _carry_out(remote, name, callbacks, {**arguments, **fixed})

    return like(operation, work)


def _target(core: Any) -> tuple[Remote, dict[str, Any]]:
    """`core` is a `Remote`, or has one in `target`, beside the arguments that all of its calls take."""
    return (core, {}) if isinstance(core, Remote) else core.target


def _carry_out(
    remote: Remote, name: str, callbacks: Iterable[str], arguments: dict[str, Any], **readers: Any
) -> Op[Any]:
    call, content = new_call_id(), None
    for keyword in callbacks:
        if (callback := arguments.pop(keyword)) is not None:
            if not callable(callback):
                raise TypeError(f"{keyword} must be a function, such as sys.stdout.write")
            arguments[keyword], readers[keyword] = True, functools.partial(_notify, callback)
    yield from remote.open()
    if arguments.get("variables") is not None:
        content = _attached_variables(arguments, remote.record["output"])
    with contextlib.ExitStack() as cleanup:
        stdin = _Stdin(remote, call, file) if (file := _streamed_input(arguments)) else None
        if stdin:
            arguments["input_follows"], readers["ready"] = True, stdin.begin
            cleanup.callback(stdin.stop)
        if toolbox := remote.toolbox:
            interpreter = arguments.get("interpreter")
            is_cell = arguments.get("language", "python") == "python" and not arguments.get("fresh")
            if name in _RESETS or (name in _RUNS_PYTHON and is_cell):
                toolbox.check_no_cell_waits(interpreter)
            if name in _RUNS_PYTHON:
                tools = cleanup.enter_context(_Tools(remote, toolbox, call, is_cell, interpreter))
                arguments["tools"], readers["tool"] = toolbox.descriptions, tools.take
        try:
            return (yield from remote.call(name, arguments, content, readers=readers, call=call))
        except SandboxError:
            if stdin and stdin.failure:
                raise stdin.failure from None
            raise


def _notify(callback: Callable[[Any], object], value: object) -> Op[None]:
    yield Notify(callback, value)


def _attached_variables(arguments: dict[str, Any], output_limit: int) -> Iterator[bytes] | None:
    """Plain data stays among the arguments. Other data follows them, and only the guest decodes it."""
    variables = arguments["variables"]
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables must map names to values, not be a {type(variables).__name__}")
    with contextlib.suppress(plain.NotPlain):
        arguments["variables"] = plain.decode(plain.encode(dict(variables), _LONGEST_PLAIN))
        return None
    sizes, pieces = encoded_data(variables, plain.limit_for(output_limit))
    arguments["variables"], arguments["attached"] = None, sizes
    return map(bytes, pieces)


def get(core: Any, expression: str, *, timeout: Timeout = FROM_POLICY) -> Op[Any]:
    from ... import data

    remote, fixed = _target(core)
    source_text("expression", expression)
    yield from remote.open()
    limit, content = plain.limit_for(remote.record["output"]), bytearray()

    def take(piece: bytes) -> Op[None]:
        if len(content) + len(piece) > limit:
            raise Violation("a value passes the limit")
        content.extend(piece)
        yield from ()

    asked = {"expression": expression, **fixed} | ({} if timeout is FROM_POLICY else {"timeout": timeout})
    try:
        yield from _carry_out(remote, "get", (), asked, content=take)
        return (yield from offload(lambda: ops.get.decoded(data.Encoded(content), limit, expression.strip())))
    except Violation as violation:
        raise (yield from _destroyed(remote, violation)) from None


get.__doc__ = ops.get.get.__doc__


def _destroyed(remote: Remote, violation: Violation) -> Op[ProtocolError]:
    yield from remote.destroy()
    return ProtocolError(f"The guest broke the protocol, so the sandbox was destroyed: {violation}.")


def _streamed_input(arguments: dict[str, Any]) -> IO[Any] | None:
    given = arguments.get("input")
    if isinstance(given, str | bytes | bytearray | memoryview):
        arguments["input"] = data = given.encode() if isinstance(given, str) else bytes(given)
        given = io.BytesIO(data) if len(data) > _LONGEST_INPUT else None
    if given is not None:
        if not hasattr(given, "read"):
            raise TypeError(f"input must be text, bytes or an open file, not {type(given).__name__}")
        del arguments["input"]
    return given


class _Stdin:
    def __init__(self, remote: Remote, call: str, file: IO[Any]) -> None:
        self._remote, self._call, self._file = remote, call, file
        self._feed: FileFeed | None = None

    @property
    def failure(self) -> Exception | None:
        return self._feed.failure if self._feed else None

    def begin(self, _: object) -> Op[None]:
        self._feed = self._feed or FileFeed(self._file, self._write, self._abort)
        yield from ()

    def stop(self) -> None:
        if self._feed:
            self._feed.stop()

    def _write(self, data: bytes) -> bool:
        return bool(self._remote.ask("call.input", {"call": self._call}, data))

    def _abort(self) -> None:
        with contextlib.suppress(SandboxError):
            self._remote.ask("call.cancel", {"call": self._call})


class _Tools(ToolRunner):
    def __init__(
        self, remote: Remote, toolbox: Toolbox, call: str, is_cell: bool, interpreter: object
    ) -> None:
        super().__init__(toolbox, is_cell=is_cell, interpreter=interpreter)
        self._remote, self._call, self._over = remote, call, False

    def __exit__(self, *exception: object) -> None:
        self._over = True
        super().__exit__(*exception)

    def take(self, asked: dict[str, Any]) -> Op[None]:
        try:
            self._toolbox.max_data = min(self._toolbox.max_data, asked["room"])
            if len(self._running) >= MAX_IN_FLIGHT:
                raise Violation("too many tool calls at once")
            yield Notify(functools.partial(self._serve, asked["ticket"]), asked["question"])
        except Violation as violation:
            raise (yield from _destroyed(self._remote, violation)) from None

    def _is_open(self) -> bool:
        return not self._over

    def _send(self, ticket: int, answer: bytes) -> None:
        """This may be an event loop's thread, so the reactor sends it."""
        asyncio.run_coroutine_threadsafe(run_async(self._deliver(ticket, answer)), reactor())

    def _deliver(self, ticket: int, answer: bytes) -> Op[None]:
        try:
            yield from self._remote.call(
                "call.answer", {"call": self._call, "ticket": ticket}, answer, is_async=True
            )
        except SandboxError:  # or the code would wait for ever
            yield from self._remote.cancel(self._call, is_async=True)
