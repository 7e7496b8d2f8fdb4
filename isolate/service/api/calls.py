"""A call in progress, and the table of operations, which the other modules fill."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from ...errors import suggest
from ..core.callers import Caller
from ..core.entry import Entry
from ..core.refusal import Refusal
from ..core.service import Service
from . import schemas
from .exchange import Exchange

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])

# For one request that brings a command's input, which waits in memory while the command is behind.
MOST_INPUT = 4 << 20
_MOST_REMEMBERED = 50_000


class Call:
    """Other requests reach it by its id, for as long as it runs.

    Attributes:
        take_input: Gets the client's further input, and no bytes at its end. It says whether more is wanted.
        take_answer: Gets a ticket, and the answer of the client's tool.
    """

    entry: Entry
    take_input: Callable[[bytes], Awaitable[bool]] | None = None
    take_answer: Callable[[int, bytes], None] | None = None

    def __init__(self, service: Service, calls: Calls, caller: Caller, exchange: Exchange) -> None:
        self.service, self.calls, self.caller, self.exchange = service, calls, caller, exchange
        self.warnings: list[Warning] = []
        self.ended = asyncio.Event()

    @property
    def most_data(self) -> int:
        """How many bytes of data a request may bring. The service has to hold them all."""
        return 2**40 if self.caller.trusted else self.exchange.most_body

    def with_warnings(self, part: dict[str, Any]) -> dict[str, Any]:
        told = [{"type": type(warning).__name__, "message": str(warning)} for warning in self.warnings]
        self.warnings.clear()
        return {**part, "warnings": told} if told else part

    async def hold(self, result: object) -> None:
        """Send a result that lasts for as long as the client keeps the reply open, and wait."""
        await self.exchange.read_all()  # only then can the client's leaving be seen
        # Nobody reads them, and on a Unix socket no proxy needs them.
        self.exchange.wants_heartbeats = not self.caller.trusted
        await self.exchange.tell(self.with_warnings({"held": result}))


class Calls:
    """By sandbox and id. The latest ids stay while their sandbox does, so a repeated request is done once."""

    def __init__(self) -> None:
        self.running: dict[tuple[str, str], Call] = {}
        # A `verify` starts sandboxes outside the ceilings, and keeps a thread that all starts need.
        self.verifying = asyncio.Lock()
        self._seen = WeakKeyDictionary[Entry, set[str]]()
        self._older = WeakKeyDictionary[Entry, set[str]]()
        self._count = 0

    def begin(self, call_id: str, call: Call) -> None:
        entry, key = call.entry, (call.entry.id, call_id)
        if key in self.running or any(call_id in ids.get(entry, ()) for ids in (self._seen, self._older)):
            raise Refusal(
                409, "A call with this id has been made or cancelled, so this one was not carried out."
            )
        self.note(entry, call_id)
        self.running[key] = call

    def note(self, entry: Entry, call_id: str) -> None:
        if self._count >= _MOST_REMEMBERED:
            self._seen, self._older, self._count = WeakKeyDictionary(), self._seen, 0
        self._seen.setdefault(entry, set()).add(call_id)
        self._count += 1


class Operation(NamedTuple):
    """`flows` says what is raw content: "in" the request, "out" in the reply, or nothing."""

    name: str
    handler: Callable[..., Awaitable[object]]
    parameters: dict[str, inspect.Parameter]
    summary: str
    returns: str
    flows: str
    # The sandbox's own methods check their arguments, with better messages.
    checked: frozenset[str]

    def check(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if name not in self.parameters:
                advice = suggest(name[:100], self.parameters) if self.parameters else "It takes none."
                raise TypeError(f"{self.name}: unknown argument {name[:100]!r}. {advice}")
            if name in self.checked and not schemas.fits(value, wanted := self.parameters[name].annotation):
                raise TypeError(f"{self.name}: {name} must be {wanted}, not {type(value).__name__}.")
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise TypeError(f"{self.name}: the argument {name!r} is missing.")


OPERATIONS: dict[str, Operation] = {}


def describe(
    name: str, handler: Callable[..., Awaitable[object]], like: Callable[..., object] | None, flows: str = ""
) -> Operation:
    """The handler takes a `Call` and its own keywords, and then those of the method that it is `like`."""
    own, others = _parameters(handler), _parameters(like) if like else {}
    returns = inspect.signature(handler).return_annotation
    return Operation(
        name,
        handler,
        others | own,
        inspect.getdoc(handler) or (like and inspect.getdoc(like)) or "",
        inspect.signature(like).return_annotation if like and returns == "object" else returns,
        flows,
        frozenset(own),
    )


def operation(
    name: str, *, like: Callable[..., object] | None = None, flows: str = ""
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        OPERATIONS[name] = describe(name, handler, like, flows)
        return handler

    return register


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    _, *parameters = inspect.signature(function).parameters.values()
    return {
        each.name: each.replace(kind=each.KEYWORD_ONLY, default=(), annotation=f"list[{each.annotation}]")
        if each.kind is each.VAR_POSITIONAL
        else each
        for each in parameters
        if each.kind is not each.VAR_KEYWORD
    }
