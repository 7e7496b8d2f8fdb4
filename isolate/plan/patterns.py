"""Matching a mount's `exclude` and `readonly` patterns against the host."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import PolicyError

# Past this, a file's path may be too long for the kernel to look up.
_LONGEST_DIRECTORY = 4096 - 257


def matches(source: Path, pattern: str) -> set[str]:
    """The paths beneath `source` that `pattern` names, as it stands or as a glob. "" is `source` itself.

    Dotfiles match too, and `**` does not wander through links.
    """
    found = set(_expand(source, "", pattern.split("/")))
    return found | {pattern} if os.path.lexists(source / pattern) else found


def is_match(path: str, pattern: str) -> bool:
    """Whether `matches` would find this relative path, if it were there."""
    names = path.split("/")
    reached = {0}
    for part in pattern.split("/"):
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], part)}
        if not reached:
            return path == pattern
    return len(names) in reached or path == pattern


def doubt(source: Path, pattern: str, found: set[str]) -> str | None:
    """What is wrong with a pattern that has found nothing, or less than it seems to ask for."""
    deep = re.sub(r"(?<=[^/])\*\*+", "*", re.sub(r"(?<![^/])\*\*+(?=[^/*])", "**/*", pattern))
    if found:
        is_short = deep != pattern and matches(source, deep) - found
        return f"stays in one directory of {source}. Did you mean {deep!r}?" if is_short else None
    guess = deep if deep != pattern else None
    with contextlib.suppress(PolicyError):  # a guess may lead where the pattern does not
        guess = next((g for g in _guesses(source, deep) if g != pattern and matches(source, g)), guess)
    return f"matches nothing in {source}." + (f" Did you mean {guess!r}?" if guess else "")


def _guesses(source: Path, pattern: str) -> Iterator[str]:
    plain = pattern.strip().replace("\\", "/").removeprefix(f"{source.name}/")
    if ".." in plain.split("/") or not plain or plain.startswith("/"):
        return
    yield from dict.fromkeys((plain, f"**/{plain.removeprefix('**/')}", plain.lower()))
    directory, name = posixpath.split(plain)
    names = [entry.name for entry in _entries(source / directory)]
    yield from (posixpath.join(directory, near) for near in difflib.get_close_matches(name, names, 1, 0.75))


def _expand(source: Path, found: str, names: list[str]) -> Iterator[str]:
    if not names:
        yield found
        return
    if names[0] == "**":
        yield from _expand(source, found, names[1:])
    for entry in _entries(source / found):
        if names[0] == "**":
            if entry.is_dir(follow_symlinks=False):
                yield from _expand(source, posixpath.join(found, entry.name), names)
        elif fnmatch.fnmatchcase(entry.name, names[0]):
            yield from _expand(source, posixpath.join(found, entry.name), names[1:])


def _entries(directory: Path) -> list[os.DirEntry[str]]:
    if not os.path.isdir(directory):
        return []
    if len(os.fsencode(directory)) > _LONGEST_DIRECTORY:
        raise PolicyError(
            f"mounts: {str(directory)[:200]}... is too deep to be searched for `exclude` and `readonly`, so "
            "a match in it would be missed. Move it, or narrow the pattern."
        )
    if os.access(directory, os.R_OK | os.X_OK, effective_ids=True):
        with os.scandir(directory) as entries:
            return list(entries)
    # What is closed to the caller is closed to the guest, unless the guest can enter it or change its mode.
    if os.access(directory, os.X_OK, effective_ids=True) or directory.stat().st_uid == os.geteuid():
        raise PolicyError(
            f"mounts: {directory} cannot be searched for `exclude` and `readonly`, so a match in it would be "
            "missed. Make it readable, or narrow the pattern."
        )
    return []
