"""A call's rich outputs as they come, and the order in which they and the two streams arrived."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from typing import Any

from ...result import EventKind
from ...shared import Violation, frames, outputs, plain
from ..drivers.steps import Notify, Op
from .exchange import Capture, Reader

RichOutputCallback = Callable[[Mapping[str, Any]], object]

# What comes after so many turns from one kind to another is listed kind by kind.
_MOST_TURNS = 10_000
ITEMS_AROUND_OUTPUTS = 32


class Timeline:
    """`room` is the limit on all the outputs together."""

    def __init__(self, room: int, on_output: RichOutputCallback | None = None) -> None:
        self.outputs: list[Mapping[str, Any]] = []
        self._room = room
        self._on_output = on_output
        self._announced = 0
        self._decoder = frames.Decoder(room)
        # Each kind in its turn, with how much of it there had been by the end of that turn.
        self._turns: list[tuple[EventKind, int]] = []

    def reader(self, kind: EventKind, capture: Capture) -> Reader:
        def take(data: bytes) -> Op[None]:
            self._note(kind, capture.total + len(data))
            return capture.take(data)

        return take

    def take(self, data: bytes, serve: Callable[[int, bytes], Op[None]]) -> Op[None]:
        """Read the next bytes of the lane of outputs. `serve` takes any question's ticket and content."""
        for kind, ticket, _, encoded in self._decoder.feed(data):
            if kind == frames.OPEN:
                yield from serve(ticket, encoded)
            else:
                self.add(plain.decode(encoded, self._room // plain.ITEM_SIZE + ITEMS_AROUND_OUTPUTS))
                yield from self.announce()

    def add(self, output: Any) -> None:
        if type(output) is not dict or not output:
            raise Violation("an output is not a mapping from MIME type to data")
        for mime_type, data in output.items():
            cost = outputs.cost(mime_type, data)
            if cost is None or cost > self._room:
                raise Violation("an output is of a kind that is not allowed, or passes the limit")
            self._room -= cost
            if mime_type in outputs.IMAGE_SIGNATURES:
                output[mime_type] = base64.b64encode(data).decode()
        self.outputs.append(output)
        self._note("output", len(self.outputs))

    def announce(self) -> Op[None]:
        """Hand the outputs that are new to the caller's function."""
        while self._on_output and self._announced < len(self.outputs):
            self._announced += 1
            yield Notify(self._on_output, self.outputs[self._announced - 1])

    def order(self, stdout: Capture, stderr: Capture) -> tuple[tuple[EventKind, int], ...]:
        """For a `Result`, which has only what the captures kept."""
        return tuple(
            (kind, end if kind == "output" else (stdout if kind == "stdout" else stderr).kept_before(end))
            for kind, end in self._turns
        )

    def _note(self, kind: EventKind, end: int) -> None:
        if len(self._turns) < _MOST_TURNS:
            if self._turns and self._turns[-1][0] == kind:
                self._turns.pop()
            self._turns.append((kind, end))
