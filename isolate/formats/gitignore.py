"""The lines of a `.gitignore`.

They may come from a client that is not trusted. So a path is matched one name at a time, by `fnmatch`, which
never backtracks over a star: one regular expression for a line with many stars could take for ever.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable

_TOKEN = re.compile(r"\\(.)|\[([!^]?)(\]?+(?:\\.|[^\]\\\[]|\[:\w+:\]|\[(?!:))*+)\]|(\\|\[.*)", re.DOTALL)
_MEMBER = re.compile(r"\\(.)|\[:(\w+):\]", re.DOTALL)
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_CLASSES |= {"blank": " \t", "space": " \t-\r", "xdigit": "0-9a-fA-F"}
_REMEMBERED_DIRECTORIES = 1024


def _name_matcher(pattern: str) -> Callable[[str], object]:
    def member(token: re.Match[str]) -> str:
        if token[1]:
            return token[1].strip("]-")
        if token[2] not in _CLASSES:
            raise ValueError(f"{pattern[:100]!r} has a class that is not supported")
        return _CLASSES[token[2]]

    def as_class(members: str) -> str:
        """`fnmatch` has no escapes: a "]" is plain if it is first, a "-" if last, and a "!" if not first."""
        escaped = {token[1] for token in _MEMBER.finditer(members)}
        text = _MEMBER.sub(member, members) + "-" * ("-" in escaped)
        if "]" in escaped:
            return "]" + text.removeprefix("]")
        return "/" * text.startswith("!") + text  # no name has a slash

    def in_python(token: re.Match[str]) -> str:
        escaped, negation, members, stray = token.groups()
        if stray == "\\":
            raise ValueError(f"{pattern[:100]!r} ends in a backslash")
        if stray:
            return "/"  # to git, a class that is never closed matches no name
        if escaped:
            return f"[{escaped}]" if escaped in "*?[" else escaped
        return f"[{'!' * len(negation)}{as_class(members)}]"

    return re.compile(fnmatch.translate(_TOKEN.sub(in_python, pattern))).match


class _Rule:
    def __init__(self, line: str) -> None:
        self.hides, self.only_directories = not line.startswith("!"), line.endswith("/")
        text = line.removeprefix("!").removesuffix("/")
        self._is_anchored = "/" in text
        names = re.sub(r"(?<![^/])\*{3,}(?![^/])", "**", text).removeprefix("/").split("/")
        if names[-1] == "**":
            names.append("*")  # what is in a directory, and not the directory itself
        *self._directories, self._last = (None if name == "**" else _name_matcher(name) for name in names)

    def matches(self, names: list[str]) -> bool:
        if not (self._last and self._last(names[-1])):
            return False
        if not self._is_anchored:
            return True
        reached, depth = {0}, len(names) - 1  # how many names can have been used up
        for matcher in self._directories:
            if matcher:
                reached = {at + 1 for at in reached if at < depth and matcher(names[at])}
            elif reached:
                reached = set(range(min(reached), depth + 1))
        return depth in reached


def _trimmed(line: str) -> str:
    """Without the spaces at its end, but for one that is escaped."""
    text = line.rstrip(" ")
    return line[: len(text) + (len(text) - len(text.rstrip("\\"))) % 2]


def matcher(lines: Iterable[str]) -> Callable[[str], bool]:
    """It tells whether git would ignore a path. A directory's ends in a slash. A bad line is a ValueError."""
    rules = [_Rule(text) for line in lines if (text := _trimmed(line)) and not text.startswith("#")][::-1]

    def is_named(path: str, is_directory: bool) -> bool:
        names = path.split("/")
        applying = (rule for rule in rules if is_directory or not rule.only_directories)
        return next((rule.hides for rule in applying if rule.matches(names)), False)

    is_hidden_directory = functools.lru_cache(_REMEMBERED_DIRECTORIES)(lambda path: is_named(path, True))

    def is_ignored(path: str) -> bool:
        path = path.lstrip("/")
        # Nothing brings back a file whose directory is ignored.
        if any(is_hidden_directory(path[: slash.start()]) for slash in re.finditer("/", path)):
            return True
        return path[-1:] not in ("", "/") and is_named(path, False)

    return is_ignored if rules else lambda path: False
