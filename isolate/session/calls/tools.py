"""Host tools: the caller's functions, which the code of a running call may ask the host to run."""

from __future__ import annotations

import abc
import asyncio
import builtins
import contextlib
import contextvars
import functools
import inspect
import keyword
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from ...backends.support import bundle
from ...errors import PolicyError
from ...shared import Violation, frames, plain
from ...shared.checking import checked
from ...shared.constants import MAX_IN_FLIGHT
from ...shared.messages import CodeRequest, ToolAnswer, ToolQuestion
from ...shared.multiplexer import ANSWERS
from ..drivers.steps import Notify, Op
from .call import Call
from .tool_descriptions import describe

Tools = Mapping[str, Callable[..., object]]

# Arguments and results get this much room, however small `limits.output` is.
_LEAST_SIZE = 1024 * 1024
_LONGEST_MESSAGE = 10_000
# The guest could not make one of these from a message alone.
_NEED_MORE_THAN_TEXT = (SyntaxError, BaseExceptionGroup)

# A tool that parses its arguments as a command line may exit over them. That must not end the caller.
_FAILURES = (Exception, SystemExit)

# The calls that are waiting for the code that runs in this context.
_awaited_by: contextvars.ContextVar[tuple[ToolRunner, ...]] = contextvars.ContextVar("awaited_by", default=())


class Toolbox:
    """A sandbox's tools. `loop` gives the event loop on which the async ones run.

    `request_size` is the most that the guest agent can hold for one call.
    """

    def __init__(
        self,
        tools: Tools,
        output_limit: int,
        loop: Callable[[], asyncio.AbstractEventLoop],
        request_size: int = frames.MAX_REQUEST,
    ) -> None:
        if not isinstance(tools, Mapping):
            raise PolicyError(
                f"tools: expected a mapping such as {{'search': search}}, not a {type(tools).__name__}."
            )
        for name, function in tools.items():
            if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
                raise PolicyError(f"tools: {name!r} is not a Python name, so the code could not call it.")
            if not callable(function):
                raise PolicyError(f"tools: {name!r} must be a function, not a {type(function).__name__}.")
        self.functions = dict(tools)
        self.loop = loop
        self.max_size = max(output_limit, _LEAST_SIZE)
        self.max_data = max(self.max_size, min(plain.limit_for(output_limit), request_size))
        self.descriptions = plain.encode({name: describe(function) for name, function in tools.items()})

    def offer(self, request: CodeRequest) -> bool:
        """Add the tools to a request, if it runs Python."""
        if request["op"] in ("cell", "reset") and "close" not in request:
            self.check_no_cell_waits(request.get("interpreter"))
        if (request["op"] != "cell" and request["op"] != "script") or "bindings" in request:
            return False
        request["tools"] = {
            "descriptions": self.descriptions,
            "max_size": self.max_size,
            "max_data": self.max_data,
        }
        return True

    def check_no_cell_waits(self, interpreter: object = None) -> None:
        """`interpreter` is the id of a further one."""
        if any(runner.holds_cell_of(self, interpreter) for runner in _awaited_by.get()):
            raise RuntimeError(
                "A tool cannot run a cell in, or reset, the interpreter whose cell is waiting for it. "
                "Use fresh=True, a command, another interpreter or another sandbox."
            )

    def calls(self, call: Call) -> ToolCalls:
        return ToolCalls(self, call)


class ToolRunner(abc.ABC):
    """Runs the tools that one call asks for. Plain ones run in the caller's thread or task, one at a time."""

    def __init__(self, toolbox: Toolbox, *, is_cell: bool, interpreter: object = None) -> None:
        self._toolbox = toolbox
        self._is_cell = is_cell
        self._interpreter = interpreter
        self._running: set[Future[ToolAnswer]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for future in tuple(self._running):
            future.cancel()

    def holds_cell_of(self, toolbox: Toolbox, interpreter: object) -> bool:
        is_same = toolbox is self._toolbox and interpreter == self._interpreter
        return is_same and self._is_cell and self._is_open()

    @abc.abstractmethod
    def _is_open(self) -> bool: ...

    @abc.abstractmethod
    def _send(self, ticket: int, answer: bytes) -> None: ...

    def _serve(self, ticket: int, question: bytes) -> object:
        asked = checked(ToolQuestion, plain.decode(question, self._toolbox.max_size // plain.ITEM_SIZE))
        name = asked["name"]
        if not name:
            self._send(ticket, plain.encode({"data": bundle.pack_late("data")}))
            return None
        if len(question) - len(asked.get("data", b"")) > self._toolbox.max_size:
            raise Violation("a tool's arguments pass the limit")
        if name not in self._toolbox.functions:
            raise Violation("a call of a tool that was not offered")
        try:
            arguments, keywords = self._arguments_of(asked)
        except ValueError as problem:
            self._answer(
                ticket,
                name,
                _failure(ValueError(f"the arguments of {name}() cannot reach the host: {problem}")),
            )
            return None
        token = _awaited_by.set((*_awaited_by.get(), self))
        try:
            value = self._toolbox.functions[name](*arguments, **keywords)
            if inspect.isawaitable(value):
                self._start(ticket, name, value)
            else:
                self._answer(ticket, name, {"value": value})
        except _FAILURES as error:
            self._answer(ticket, name, _failure(error))
        finally:
            _awaited_by.reset(token)
        return None

    def _arguments_of(self, asked: ToolQuestion) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if "data" not in asked:
            return asked["arguments"], asked["keywords"]
        from ... import data

        both = data.decode(asked["data"], self._toolbox.max_data)
        if type(both) is not tuple or list(map(type, both)) != [tuple, dict]:
            raise Violation("a tool's arguments are malformed")
        return both

    def _start(self, ticket: int, name: str, work: Awaitable[object]) -> None:
        def finish(future: Future[ToolAnswer]) -> None:
            self._running.discard(future)
            try:
                answer = future.result()
            except BaseException as error:  # it was cancelled, most likely
                answer = _failure(error)
            self._answer(ticket, name, answer)

        future = asyncio.run_coroutine_threadsafe(_awaited(work), self._toolbox.loop())
        self._running.add(future)
        future.add_done_callback(finish)

    def _answer(self, ticket: int, name: str, answer: ToolAnswer) -> None:
        if not self._is_open():
            return
        try:
            encoded = self._encode(answer)
        except Exception as problem:  # an async tool's caller would otherwise wait for ever
            encoded = plain.encode(_failure(TypeError(f"the result of {name}() cannot be sent: {problem}")))
        self._send(ticket, encoded)

    def _encode(self, answer: ToolAnswer) -> bytes:
        try:
            return plain.encode(answer, self._toolbox.max_size)
        except plain.TooLarge:
            raise
        except plain.NotPlain:
            from ... import data
        encoded = data.encode(answer["value"], self._toolbox.max_data, "result", keeps_scalars=False)
        return plain.encode({"data": bytes(encoded)})


class ToolCalls(ToolRunner):
    """Takes the questions from a call's lane, and writes the answers to another."""

    def __init__(self, toolbox: Toolbox, call: Call) -> None:
        super().__init__(
            toolbox, is_cell=call.request["op"] == "cell", interpreter=call.request.get("interpreter")
        )
        self._call = call
        self._decoder = frames.Decoder(toolbox.max_data + frames.MAX_DATA)  # with the record around it
        self._largest_answer = toolbox.max_size

    def take(self, data: bytes) -> Op[None]:
        """Read the next bytes of the lane of questions."""
        try:
            for _, ticket, _, question in self._decoder.feed(data):
                if not self._is_open():
                    return
                unsent = len(self._call.channel.lanes[ANSWERS].buffer) // self._largest_answer
                if len(self._running) >= MAX_IN_FLIGHT or unsent > MAX_IN_FLIGHT:
                    raise Violation("too many tool calls at once")
                yield Notify(functools.partial(self._serve, ticket), question)
        except Violation as violation:
            self._call.running.connection.violate(violation)

    def _is_open(self) -> bool:
        return not (self._call.timed_out or self._call.outcome or self._call.over)

    def _send(self, ticket: int, answer: bytes) -> None:
        connection = self._call.running.connection
        with connection.held():
            self._largest_answer = max(self._largest_answer, len(answer))
            self._call.channel.write(ANSWERS, frames.pack(frames.CLOSE, ticket, payload=answer))
        connection.send_soon()


async def _awaited(work: Awaitable[object]) -> ToolAnswer:
    try:
        return {"value": await work}
    except _FAILURES as error:
        return _failure(error)


def _failure(error: BaseException) -> ToolAnswer:
    """All that the guest learns of an exception: no traceback, cause or attribute."""
    bases = (kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    usable = (kind for kind in bases if issubclass(kind, Exception))
    base = next((kind for kind in usable if not issubclass(kind, _NEED_MORE_THAN_TEXT)), Exception)
    message = "<str() failed>"
    with contextlib.suppress(Exception):
        message = str(error)[:_LONGEST_MESSAGE]
    return {"error": {"name": type(error).__name__, "base": base.__name__, "message": message}}
