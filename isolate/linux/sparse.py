"""Reading a file that is mostly holes."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator


def pieces_with_data(fd: int, size: int, piece_size: int) -> Iterator[tuple[int, bytes]]:
    """Of the first `size` bytes, each piece that is not all zeros, after its offset."""
    at, zeros = 0, bytes(piece_size)
    while at < size:
        try:
            at = os.lseek(fd, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if not (piece := os.pread(fd, max(0, min(piece_size, size - at)), at)):
            return
        if not zeros.startswith(piece):
            yield at, piece
        at += len(piece)
