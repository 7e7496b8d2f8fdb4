"""The stream to the guest agent, over two pipes."""

from __future__ import annotations

import contextlib
import fcntl

from ..base import DescriptorStream

_WIDE = 1024 * 1024
_BULK = 4 * _WIDE


class PipeStream:
    """Each system call is dear under gVisor, so pipes that prove to carry bulk are widened.

    The others are not, since each user has an allowance of pipe memory.
    """

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.read_fd, self.write_fd = read_fd, write_fd
        self._stream = DescriptorStream(read_fd, write_fd)
        self._left = {read_fd: _BULK, write_fd: _BULK}

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._count(self.read_fd, len(data))
        return data

    def write(self, data: memoryview) -> int:
        written = self._stream.write(data)
        self._count(self.write_fd, written)
        return written

    def _count(self, fd: int, size: int) -> None:
        if 0 < self._left[fd] <= size:
            with contextlib.suppress(OSError):  # the allowance is used up
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _WIDE)
        self._left[fd] -= size
