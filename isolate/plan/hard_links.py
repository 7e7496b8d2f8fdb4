"""The other names of hidden files. To hide one name alone would hide nothing."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Container, Iterator
from pathlib import Path

_OUT_OF_REACH = (FileNotFoundError, NotADirectoryError, PermissionError)


def other_names(source: Path, hidden: Collection[str]) -> list[str]:
    """Both are relative to `source`, and none of `hidden` lies in another."""
    unfound: dict[tuple[int, int], int] = {}
    for top in hidden:
        for _, status in regular_files(source, top):
            if status.st_nlink > 1:
                identity = status.st_dev, status.st_ino
                unfound[identity] = unfound.get(identity, status.st_nlink) - 1
    if not any(unfound.values()):
        return []
    shown = regular_files(source, "", set(hidden))
    return [path for path, status in shown if (status.st_dev, status.st_ino) in unfound]


def regular_files(
    source: Path, top: str, skipped: Container[str] = ()
) -> Iterator[tuple[str, os.stat_result]]:
    """Those at or beneath `top` that can be reached. None is opened, and no link is followed."""
    waiting = [top]
    while waiting:
        path = waiting.pop()
        on_host = f"{source}/{path}" if path else source
        with contextlib.suppress(*_OUT_OF_REACH):
            status = os.lstat(on_host)
            if stat.S_ISREG(status.st_mode):
                yield path, status
            elif stat.S_ISDIR(status.st_mode):
                inner = (f"{path}/{name}" if path else name for name in os.listdir(on_host))
                waiting += (child for child in inner if child not in skipped)
