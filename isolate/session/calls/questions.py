"""The questions of one cell, which come on the lane of outputs. Each answer goes back in small messages."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...shared import Violation, plain
from ...shared.messages import CellAnswer
from ...shared.multiplexer import MAX_MESSAGE
from ..drivers.steps import Op, deadline_in
from .call import Call

# Takes a question and the seconds that are left. Gives the answer, and a hint for the caller.
Answerer = Callable[[object, float | None], Op[tuple[CellAnswer, str]]]

_MOST_ANSWERS = 100
_MOST_ITEMS = 10_000
_PIECE = MAX_MESSAGE - 256


class Questions:
    def __init__(self, call: Call, answerer: Answerer | None, timeout: float | None) -> None:
        self.hint = ""
        self._call = call
        self._answerer = answerer
        self._deadline = deadline_in(timeout)
        self._count = 0

    def serve(self, ticket: int, question: bytes) -> Op[None]:
        self._count += 1
        # Answers queue up for a guest that does not read them.
        if not self._answerer or self._count > 10 * _MOST_ANSWERS:
            raise Violation("a question from what is not a cell, or too many of them")
        if self._call.timed_out or self._call.outcome or self._call.over:
            return
        answer: CellAnswer = {"error": f"One cell can install only {_MOST_ANSWERS} times."}
        if self._count <= _MOST_ANSWERS:
            seconds = None if self._deadline is None else self._deadline - time.monotonic()
            answer, hint = yield from self._answerer(plain.decode(question, _MOST_ITEMS), seconds)
            self.hint = hint or self.hint
        encoded = plain.encode(answer)
        for at in range(0, len(encoded), _PIECE):
            self._call.send({"answer": (ticket, encoded[at : at + _PIECE], at + _PIECE >= len(encoded))})
