"""Reading a file of the caller's without dropping the caller's locks on it.

To close any descriptor of a file drops all of the process's POSIX locks on it. Another process would then
take the caller's SQLite database for unused, and delete its log. So such a descriptor is set aside, for the
next read, until a later one finds the file unlocked.
"""

from __future__ import annotations

import os
import struct

_F_OFD_GETLK = 36  # unlike F_GETLK, it tells of this process's locks too
_FLOCK = struct.Struct("hhqqi4x")

# Each descriptor's file. Whoever removes an entry owns the descriptor.
_set_aside: dict[int, os.stat_result] = {}


def take_back(name: str, parent: int | None) -> int:
    """A descriptor that was set aside for this file, or -1."""
    for fd, status in tuple(_set_aside.items()):
        is_wanted = os.path.samestat(status, os.stat(name, dir_fd=parent, follow_symlinks=False))
        if is_wanted and _set_aside.pop(fd, None) is not None:
            os.lseek(fd, 0, os.SEEK_SET)
            return fd
    return -1


def close(fd: int) -> None:
    earlier = [other for other in tuple(_set_aside) if _set_aside.pop(other, None)] if _set_aside else ()
    for each in (fd, *earlier):
        if _is_locked(each) and _is_open_elsewhere(each):
            _set_aside[each] = os.fstat(each)
        else:
            os.close(each)


def _is_locked(fd: int) -> bool:
    import fcntl  # Windows has none

    try:
        answer = fcntl.fcntl(fd, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except OSError:
        return False  # this file system has no locks
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _is_open_elsewhere(fd: int) -> bool:
    """If not, the lock is another's. A sandbox must not be able to make us hoard descriptors."""
    status = os.fstat(fd)
    try:
        others = set(map(int, os.listdir("/proc/self/fd"))) - {fd, *_set_aside}
    except OSError:
        return False
    for other in others:
        try:
            if os.path.samestat(status, os.fstat(other)):
                return True
        except OSError:
            continue  # closed since it was listed
    return False
