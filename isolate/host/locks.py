"""File locks, which the kernel releases when their holder dies."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


def lock(path: str, cleanup: ExitStack, *, exclusive: bool, wait: bool = True) -> int | None:
    """Lock the file at `path` until `cleanup` closes, and return its descriptor.

    An exclusive lock creates the file, and its holder may move or delete it. `None` means that there
    is no such file, or without `wait` that the lock is taken.
    """
    import fcntl  # Not on Windows, where this package must still import.

    flags = os.O_RDWR | os.O_CREAT if exclusive else os.O_RDONLY
    operation = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
    while True:
        try:
            fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
        except FileNotFoundError:
            return None
        held = False
        try:
            fcntl.flock(fd, operation)
            # The last holder may have removed the file while we waited.
            held = os.path.samestat(os.fstat(fd), os.stat(path))
        except BlockingIOError:
            return None
        except FileNotFoundError:
            pass
        finally:
            if not held:
                os.close(fd)
        if held:
            cleanup.callback(os.close, fd)
            # Closing is not enough while a fork holds the descriptor too.
            cleanup.callback(_unlock, fd, os.getpid())
            return fd


def _unlock(fd: int, holder: int) -> None:
    import fcntl

    if os.getpid() == holder:
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextmanager
def locked(directory: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock a directory. Without `wait`, a lock that is taken raises `BlockingIOError`."""
    import fcntl

    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough while a fork holds the descriptor
        os.close(fd)
