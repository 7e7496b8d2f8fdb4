"""The wheels that sandboxes share, each in a directory that is named after its SHA-256.

An install works on copies of its own, so any entry can be removed at any time, and nothing is locked. The
cache only saves time: an entry that is missing, damaged or cannot be written costs a download.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ...host.paths import cache_directory

_MOST_BYTES = 2 << 30


def _home() -> Path:
    return cache_directory() / "wheels/v1"


def _digest(wheel: Path) -> str:
    with open(wheel, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_out(sha256: str, directory: Path) -> Path | None:
    """A copy of the wheel in `directory`, if the cache has it whole."""
    entry = _home() / sha256
    with contextlib.suppress(OSError):
        for wheel in entry.glob("*.whl"):
            os.utime(entry)  # its last use
            if _digest(copy := shutil.copyfile(wheel, directory / wheel.name)) == sha256:
                return copy
            shutil.rmtree(entry)
    return None


def add(wheels: Iterable[Path], work: Path) -> None:
    """Keep copies, and drop the least recently used entries that no longer fit."""
    room = _MOST_BYTES
    for wheel in wheels:
        with contextlib.suppress(OSError):  # another install may have just added it
            if wheel.stat().st_size <= room:
                (draft := work / _digest(wheel)).mkdir()
                shutil.copyfile(wheel, draft / wheel.name)
                _home().mkdir(parents=True, exist_ok=True)
                draft.rename(_home() / draft.name)
    entries = []
    for entry in _home().glob("*"):
        with contextlib.suppress(OSError):
            entries.append((entry.stat().st_mtime_ns, sum(f.stat().st_size for f in entry.iterdir()), entry))
    for _, size, entry in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            shutil.rmtree(entry, ignore_errors=True)
