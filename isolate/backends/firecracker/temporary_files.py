"""Files for one VMM to write. Each loses its name once the VMM has it, so that it goes when the VMM does."""

from __future__ import annotations

import contextlib
import os
import time
from contextlib import ExitStack

from . import cache

_SECONDS_UNTIL_ABANDONED = 3600


def make(name: str, until_launched: ExitStack, size: int = 0) -> str:
    """Return the path of a new sparse file."""
    directory = cache.directory() / "starting"
    directory.mkdir(exist_ok=True)
    for old in directory.iterdir():  # left by a caller that was killed in mid-start
        with contextlib.suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - _SECONDS_UNTIL_ABANDONED:
                old.unlink()
    path = directory / name
    until_launched.callback(path.unlink, missing_ok=True)
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), 0o666)  # for the VMM's own id; the cache's directory keeps others out
        file.truncate(size)
    return os.path.realpath(path)
