"""Matching a mount's `exclude` and `readonly` patterns against the host."""

from __future__ import annotations

import fnmatch
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from ..errors import PolicyError


def matches(source: Path, pattern: str) -> set[str]:
    """The paths beneath `source` that `pattern` names, as it stands or as a glob. "" is `source` itself.

    Dotfiles match too, and `**` does not wander through links.
    """
    found = set(_expand(source, "", pattern.split("/")))
    return found | {pattern} if os.path.lexists(source / pattern) else found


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
