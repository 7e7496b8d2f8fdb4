"""Putting a finished directory in the place of an earlier one."""

from __future__ import annotations

import contextlib
import errno
from pathlib import Path

from ..shared import libc

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_directory(target: Path, new: Path) -> None:
    """In one step, so that a reader finds one or the other. The earlier one ends up in `new`'s parent."""
    if not target.exists():
        new.rename(target)
        return
    try:
        libc.call("renameat2", _AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)
    except (OSError, AttributeError) as error:
        # NFS cannot exchange two names, and an old musl has no such function.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(target.rename(new.with_name("old")).rename, target)
            new.rename(target)
            on_failure.pop_all()
