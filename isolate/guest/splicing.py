"""A large file's content, from the worker's stdin into its draft, with no copy but the kernel's own."""

from __future__ import annotations

import errno
import os

from ..shared import drafts, libc
from ..shared.multiplexer import WINDOW
from .pipes import resize


def move_from_stdin(fd: int, size: int) -> None:
    # By way of our own pipe. One is locked while it is spliced, so a slow disk would hold up the agent.
    out, into = os.pipe()
    resize(into, WINDOW)
    try:
        left = size
        while left:
            count = _splice(0, into, left)
            if not count:
                raise OSError(errno.ECANCELED, "The content was cut short")
            if left == size:  # only now, or the agent would set its own size afterwards
                resize(0, WINDOW)
            left -= count
            while count:
                count -= _move(out, fd, count)
    finally:
        os.close(out)
        os.close(into)


def _move(pipe: int, file: int, size: int) -> int:
    try:
        return _splice(pipe, file, size)
    except OSError as error:
        if error.errno != errno.EINVAL:  # not every file system takes a splice
            raise
    data = os.read(pipe, size)
    drafts.write_all(file, data)
    return len(data)


def _splice(source: int, target: int, size: int) -> int:
    """`os` has it only from Python 3.10."""
    try:
        return libc.call("splice", source, None, target, None, min(size, WINDOW), 0)
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or errno.EIO)) from None
