"""`${NAME:-default}` and its like in a project that is to be run, where every variable needs a value."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import attrs

from ..place import Notes, Place, UnreadableError

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\$\$|\$({_NAME})|\$\{{({_NAME})(\}}|:?[-+?])|\$\{{|[^${{}}]+|.", re.DOTALL)
_DEEPEST = 16
# Linux passes no longer argument or variable to a program. Variables that double each other stop here.
_LONGEST = 128 * 1024


def interpolate(word: str, values: Mapping[str, str], place: Place, notes: Notes) -> str:
    return _Interpolation(_TOKEN.finditer(word), values, place, notes).text(0, is_used=True)


@attrs.frozen
class _Interpolation:
    tokens: Iterator[re.Match[str]]
    values: Mapping[str, str]
    place: Place
    notes: Notes

    def text(self, depth: int, *, is_used: bool) -> str:
        """To the end, or within a variable to its closing brace. A default that is not used cannot fail."""
        pieces, length, braces = list[str](), 0, 0
        for token in self.tokens:
            braces += (token[0] == "{") - (token[0] == "}")
            if depth and braces < 0:
                return "".join(pieces)
            pieces.append(self._piece(token, depth, is_used))
            if (length := length + len(pieces[-1])) > _LONGEST:
                raise UnreadableError(self.place, "With its variables, this value is over 128 KiB.")
        if depth:
            raise UnreadableError(self.place, "A variable has no closing brace. For a plain $, write $$.")
        return "".join(pieces)

    def _piece(self, token: re.Match[str], depth: int, is_used: bool) -> str:
        if token[0] == "${" or depth > _DEEPEST:
            raise UnreadableError(
                self.place, "Write a variable as ${NAME} or ${NAME:-default}. For a plain $, write $$."
            )
        if not (name := token[1] or token[2]):
            return "$" if token[0] == "$$" else token[0]
        value, operator = self.values.get(name), token[3] or "}"
        remedy = f"Your environment is not read, so give it in variables={{{name!r}: ...}} or in .env."
        if operator == "}":
            if value is None and is_used:
                self.notes.note(self.place, f"{name} is not set, and stands for nothing. {remedy}")
            return value or ""
        is_set = bool(value) if operator[0] == ":" else value is not None
        other = self.text(depth + 1, is_used=is_used and is_set == (operator[-1] == "+"))
        if operator[-1] == "+":
            return other if is_set else ""
        if operator[-1] == "?" and is_used and not is_set:
            raise UnreadableError(self.place, f"{name} needs a value{f' ({other})' * bool(other)}. {remedy}")
        return value or "" if is_set else other
