"""`get`: the value of an expression, as data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from ...backends.support import bundle
from ...errors import SandboxError, printable
from ...shared import Violation
from ...shared.messages import CellRequest
from ..drivers.steps import Op, offload
from ..running import RunningSandbox
from ..session import Session
from . import arguments
from .arguments import FROM_POLICY, Timeout
from .execute import cell_request, finish, streams_of

if TYPE_CHECKING:
    from ...data import Encoded

_LONGEST_NAME = 80
# Less than this is decoded sooner than a thread is woken.
_QUICK_SIZE = 1024


def get(session: Session, expression: str, *, timeout: Timeout = FROM_POLICY) -> Op[Any]:
    """The value of a Python expression, as data: plain data, dates, sets, arrays, frames and the like.

    It is evaluated among the cells' variables. If that fails, it raises `ExecutionError`. A part that cannot
    cross is a `TypeError` which names it, and a value past 32 times `limits.output` is a `ValueError`.
    """
    yield from session.learn_workdir()
    return (yield from value_of(session, cell_request(session, expression, None), timeout))


def get_encoded(session: Session, expression: str, *, timeout: Timeout = FROM_POLICY) -> Op[Encoded]:
    """For passing on. Nothing but their size has been checked of these bytes."""
    yield from session.learn_workdir()
    return (yield from fetch(session, cell_request(session, expression, None), timeout))


def value_of(session: Session, request: CellRequest, timeout: Timeout) -> Op[Any]:
    """The request's code is the expression."""
    encoded = yield from fetch(session, request, timeout)

    def decode() -> Any:
        return decoded(encoded, request["data"]["limit"], str(request["code"]))

    try:
        return decode() if len(encoded) < _QUICK_SIZE else (yield from offload(decode))
    except Violation as violation:
        raise (yield from _destroyed((yield from session.running()), violation)) from None


def decoded(encoded: Encoded, limit: int, expression: str) -> Any:
    """Raises `Violation` if it is forged."""
    from ... import data

    try:
        return data.decode(encoded, limit)
    except data.Unavailable as problem:
        raise ValueError(f"{_name(expression)} cannot reach the caller: {printable(str(problem))}.") from None


def fetch(session: Session, request: CellRequest, timeout: Timeout) -> Op[Encoded]:
    from ... import data

    request["code"] = expression = arguments.source_text("expression", request["code"]).strip()
    limit = data.limit_for(session.policy.limits.output)
    request["data"] = {"codec": bundle.pack_late("data"), "limit": limit, "sizes": {}}
    request["get"] = _name(expression)
    running, content = (yield from session.running()), bytearray()

    def take(piece: bytes) -> Op[None]:
        if len(content) + len(piece) > limit:
            running.connection.violate("a value passes the limit")
        else:
            content.extend(piece)
        yield from ()

    streams = attrs.evolve(streams_of(session, None, None, None), data=take)
    result = yield from finish(session, request, streams, timeout, None)
    match result.check().value:
        case None if content:
            return data.Encoded(content)
        case None:
            raise ValueError(f"{request['get']} has no value: it ended the cell.")
        case (True, str(problem)):
            raise ValueError(
                f"{printable(problem[:1000])}. Raise limits.output, of which data may take 32 times, "
                "get it in parts, or write a file."
            )
        case (False, str(problem)):
            raise TypeError(f"{printable(problem[:1000])}.")
    raise (yield from _destroyed(running, "a value's refusal is malformed"))


def _name(expression: str) -> str:
    """What a path into the value starts with."""
    if len(expression) > _LONGEST_NAME or "\n" in expression:
        return "value"
    return expression if expression.replace(".", "_").isidentifier() else f"({expression})"


def _destroyed(running: RunningSandbox, problem: object) -> Op[SandboxError]:
    running.connection.violate(problem)
    yield from offload(running.destroy)
    return running.error()
