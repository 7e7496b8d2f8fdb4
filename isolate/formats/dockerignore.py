"""The patterns of `.dockerignore`, which are also those of `COPY --exclude`.

The file is untrusted, so a path is matched one name at a time: a regular expression with many stars could
take for ever.
"""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Callable, Iterable

from .place import Place, UnreadableError

_TOKEN = re.compile(r"\\(.)|\[(\^?)((?:\\.|[^\]\\])+)\]|([\[\\])", re.DOTALL)
_MOST_PATTERNS, _LONGEST_PATTERN = 10_000, 4096


def has_wildcard(pattern: str) -> bool:
    return any(sign in pattern for sign in "*?[")


def name_matcher(pattern: str, place: Place) -> Callable[[str], object]:
    """For one name of a path, by Go's rules, in which `^` negates a class and a backslash escapes."""

    def in_python(token: re.Match[str]) -> str:
        escaped, negation, members, stray = token.groups()
        if stray:
            raise UnreadableError(
                place, f"A pattern has a stray `{stray}`. Write `\\{stray}` to mean the sign."
            )
        if escaped:
            return f"[{escaped}]" if has_wildcard(escaped) else escaped
        members = re.sub(r"\\(.)", r"\1", members)
        if members.startswith("!") and not negation:
            return f"[{members[1:]}!]" if members[1:] else "!"
        return f"[{'!' * len(negation)}{members}]"

    if len(pattern) > _LONGEST_PATTERN:
        raise UnreadableError(place, f"A pattern is longer than {_LONGEST_PATTERN} characters.")
    if not has_wildcard(pattern) and "\\" not in pattern:
        return pattern.__eq__
    return re.compile(fnmatch.translate(_TOKEN.sub(in_python, pattern))).match


class Pattern:
    """A path, in which `**` stands for any number of directories."""

    def __init__(self, text: str, place: Place) -> None:
        names = posixpath.normpath("/" + text.strip("/"))[1:].split("/")
        if names[-1] == "**":
            names.append("*")  # what is in a directory, and not the directory itself
        self._parts: list[Callable[[str], object] | None] = []
        for name in names:
            if name.startswith("**") and self._parts[-1:] != [None]:
                self._parts.append(None)
            if name != "**":
                self._parts.append(name_matcher(name, place))

    def matches(self, names: list[str]) -> bool:
        """Whether it names this path, or a directory above it."""
        return len(self._parts) in self._positions(names)

    def may_match_beneath(self, names: list[str]) -> bool:
        return bool(self._positions(names))

    def _positions(self, names: list[str]) -> set[int]:
        """How many parts can have been used up by `names`."""
        positions = {0}
        for name in names:
            before, positions = positions, set()
            for at in before:
                if self._parts[at] is None:
                    positions.add(at)
                    at += 1
                if (part := self._parts[at]) and part(name):
                    positions.add(at + 1)
            if not positions or len(self._parts) in positions:
                break
        return positions


class Ignored:
    """The last pattern that matches a path decides. One that starts with `!` brings the path back."""

    def __init__(self, patterns: Iterable[tuple[Place, str]] = ()) -> None:
        self._rules: list[tuple[Pattern, bool]] = []
        for place, text in patterns:
            if text == "!":
                raise UnreadableError(place, "Put a pattern after `!`.")
            if len(self._rules) == _MOST_PATTERNS:
                raise UnreadableError(place, f"There are more than {_MOST_PATTERNS} patterns.")
            self._rules.insert(0, (Pattern(text.removeprefix("!").strip(), place), not text.startswith("!")))

    @classmethod
    def parse(cls, text: str, name: str) -> Ignored:
        lines = enumerate(text.split("\n"), 1)
        return cls((Place(name, n), line.strip()) for n, line in lines if line.strip() and line[0] != "#")

    def __contains__(self, path: str) -> bool:
        names = path.strip("/").split("/")
        return any(names) and next((hides for pattern, hides in self._rules if pattern.matches(names)), False)

    def with_all_beneath(self, path: str) -> bool:
        """Whether a walk can pass it by."""
        names = path.strip("/").split("/")
        exceptions = (pattern for pattern, hides in self._rules if not hides)
        return path in self and not any(pattern.may_match_beneath(names) for pattern in exceptions)
