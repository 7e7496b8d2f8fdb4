"""Measuring and removing a tree of the host's that a sandbox writes to. No link in it is followed."""

from __future__ import annotations

import errno
import os
import stat

from ..shared.trees import MAX_DEPTH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_BLOCK = 512
# What a file is taken to cost at least, so that empty ones cannot use up the host's inodes.
_LEAST_SIZE = 512
_LISTABLE = stat.S_IRUSR | stat.S_IXUSR
_DIRECTORY = os.O_DIRECTORY | os.O_NOFOLLOW


def usage(most: int, *groups: Iterator[os.stat_result]) -> int:
    """The bytes that these files take. Counting stops past `most`."""
    counted: set[int] = set()
    used = 0
    for group in groups:
        for status in group:
            used += _LEAST_SIZE if status.st_ino in counted else max(status.st_blocks * _BLOCK, _LEAST_SIZE)
            if used > most:
                return used
            if status.st_nlink != 1:
                counted.add(status.st_ino)
    return used


def files(
    name: str, parent: int | None = None, depth: int = 0, *, reads_all: bool = False
) -> Iterator[os.stat_result]:
    """All that lies beneath a directory. The sandbox may be rearranging it, or have made it unreadable.

    Unless we have the capability that `reads_all`, such a directory is opened up for a moment.
    """
    if depth > MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"directories over {MAX_DEPTH} deep cannot be held to limits.disk")
    changed = (FileNotFoundError, NotADirectoryError, *([] if reads_all else [PermissionError]))
    try:
        directory = os.open(name, os.O_PATH | _DIRECTORY, dir_fd=parent)
    except changed:
        return
    own, mode = f"/proc/self/fd/{directory}", stat.S_IMODE(os.fstat(directory).st_mode)
    is_shut = not reads_all and ~mode & _LISTABLE
    try:
        if is_shut:
            os.chmod(own, mode | _LISTABLE)
        for entry in os.listdir(own):
            try:
                status = os.lstat(entry, dir_fd=directory)
            except FileNotFoundError:
                continue
            yield status
            if stat.S_ISDIR(status.st_mode):
                yield from files(entry, directory, depth + 1, reads_all=reads_all)
    except changed:
        return
    finally:
        if is_shut and stat.S_IMODE(os.fstat(directory).st_mode) == mode | _LISTABLE:
            os.chmod(own, mode)
        os.close(directory)


def unnamed_files(proc: str, pids: Iterable[int | str], top: str) -> Iterator[os.stat_result]:
    """Files on the file system of `top` that were deleted, or never had a name, and are still open."""
    # An overlay has a device number of its own, but tells the size of the file system that it writes to.
    size = os.statvfs(top).f_blocks
    for pid in pids:
        try:
            numbers = os.listdir(f"{proc}/{pid}/fd")
        except OSError:
            continue
        for number in numbers:
            path = f"{proc}/{pid}/fd/{number}"
            try:
                status = os.stat(path)
                if not status.st_nlink and os.statvfs(path).f_blocks == size:
                    yield status
            except OSError:
                continue


def remove_tree(top: str) -> None:
    """Whatever the modes and the depth. If the tree is still changing, this may fail, but stays in it."""
    here = os.open(top, os.O_RDONLY | _DIRECTORY)
    try:
        # For each level, the directory and its entries that are left. The last of those is the way down.
        levels = [(os.fstat(here), os.listdir(here))]
        while levels[0][1]:
            left = levels[-1][1]
            if not left:
                levels.pop()
                here = _step(here, "..")
                if not os.path.samestat(os.fstat(here), levels[-1][0]):
                    raise OSError(errno.EBUSY, "A directory was moved while it was being removed", top)
                os.rmdir(levels[-1][1].pop(), dir_fd=here)
                continue
            try:
                os.unlink(left[-1], dir_fd=here)
                left.pop()
            except IsADirectoryError:
                try:
                    os.rmdir(left[-1], dir_fd=here)
                    left.pop()
                except OSError:
                    _open_up(here, left[-1])
                    here = _step(here, left[-1])
                    levels.append((os.fstat(here), os.listdir(here)))
    finally:
        os.close(here)
    os.rmdir(top)


def _open_up(here: int, name: str) -> None:
    directory = os.open(name, os.O_PATH | _DIRECTORY, dir_fd=here)
    try:
        os.chmod(f"/proc/self/fd/{directory}", stat.S_IRWXU)
    finally:
        os.close(directory)


def _step(here: int, name: str) -> int:
    there = os.open(name, os.O_RDONLY | _DIRECTORY, dir_fd=here)
    os.close(here)
    return there
