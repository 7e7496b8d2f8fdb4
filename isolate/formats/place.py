"""Where in a file something stands, and what a reader has to say about it."""

from __future__ import annotations

from typing import Protocol

import attrs

from ..errors import SandboxError, printable


@attrs.frozen
class Place:
    """A line of a file, or a field of what the engine says about a container."""

    file: str | None = None
    line: int | None = None
    field: str | None = None

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.field) if part)


class UnreadableError(SandboxError):
    """The set-up cannot be read, so nothing is known about it."""

    def __init__(self, place: Place | str, problem: str) -> None:
        super().__init__(one_line(f"{place}: {problem}"))


class Notes(Protocol):
    """Takes what a reader had to assume. `target` names the files that were read."""

    target: str

    def note(self, place: Place, message: str) -> None: ...


def one_line(text: str) -> str:
    """A line break in a name could forge a line of the report."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
