"""The sandbox's share of the host: measuring it while the sandbox runs, and removing its files after."""

from __future__ import annotations

import errno
import os
import stat
import time

from ....guest import workload
from ....linux.process_tree import ProcessTree
from ....shared.trees import MAX_DEPTH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SHORTEST_PAUSE = 0.2
# A large tree is looked at less often, so that looking takes no more than a sixth of a core.
_PAUSE_PER_LOOK = 5
_BLOCK = 512
# What a file is taken to cost at least, so that empty ones cannot use up the host's inodes.
_LEAST_SIZE = 512
# So that one file which the kernel has stopped at the limit does not cost the whole sandbox.
_LEEWAY = 256 * 1024
_LISTABLE = stat.S_IRUSR | stat.S_IXUSR


def watch(family: ProcessTree, top: str, disk: int, processes: int | None, spare: int) -> None:
    """Return when a limit has been passed, having said which."""
    device = os.stat(top).st_dev
    pause = _SHORTEST_PAUSE
    while True:
        time.sleep(pause)
        began = time.thread_time()
        table = family.table()
        if processes and sum(process.threads for process in table.values()) > processes + spare:
            workload.complain(f"the sandbox was destroyed: it passed limits.processes, which is {processes}.")
            return
        if _exceeds(disk + _LEEWAY, _files(top), _unnamed_files(list(table), device)):
            workload.complain(f"the sandbox was destroyed: it passed limits.disk ({disk / 2**20:g} MiB).")
            return
        pause = max(_SHORTEST_PAUSE, (time.thread_time() - began) * _PAUSE_PER_LOOK)


def _exceeds(limit: int, *groups: Iterator[os.stat_result]) -> bool:
    counted: set[int] = set()
    for group in groups:
        for status in group:
            limit -= _LEAST_SIZE if status.st_ino in counted else max(status.st_blocks * _BLOCK, _LEAST_SIZE)
            if limit < 0:
                return True
            if status.st_nlink != 1:
                counted.add(status.st_ino)
    return False


def _files(name: str, parent: int | None = None, depth: int = 0) -> Iterator[os.stat_result]:
    """All that lies beneath a directory. The sandbox may be rearranging it, or have made it unreadable."""
    if depth > MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"directories over {MAX_DEPTH} deep cannot be held to limits.disk")
    try:
        directory = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    own, mode = f"/proc/self/fd/{directory}", stat.S_IMODE(os.fstat(directory).st_mode)
    try:
        if ~mode & _LISTABLE:
            os.chmod(own, mode | _LISTABLE)
        for entry in os.listdir(own):
            try:
                status = os.lstat(entry, dir_fd=directory)
            except FileNotFoundError:
                continue
            yield status
            if stat.S_ISDIR(status.st_mode):
                yield from _files(entry, directory, depth + 1)
    except (FileNotFoundError, PermissionError):
        return
    finally:
        if ~mode & _LISTABLE and stat.S_IMODE(os.fstat(directory).st_mode) == mode | _LISTABLE:
            os.chmod(own, mode)
        os.close(directory)


def _unnamed_files(pids: list[int], device: int) -> Iterator[os.stat_result]:
    """Files that were deleted, or never had a name, and are still open."""
    for pid in pids:
        try:
            numbers = os.listdir(f"/proc/{pid}/fd")
        except OSError:
            continue
        for number in numbers:
            try:
                status = os.stat(f"/proc/{pid}/fd/{number}")
            except OSError:
                continue
            if status.st_dev == device and not status.st_nlink:
                yield status


def remove_tree(top: str) -> None:
    """Follows no link, whatever the modes and the depth. Nothing may be changing the tree any more."""
    here = os.open(top, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    # For each level, the entries that are left. The last of each but the deepest is the way down.
    levels = [os.listdir(here)]
    while levels[0]:
        if not levels[-1]:
            levels.pop()
            here = _step(here, "..")
            os.rmdir(levels[-1].pop(), dir_fd=here)
        elif stat.S_ISDIR(os.lstat(levels[-1][-1], dir_fd=here).st_mode):
            os.chmod(levels[-1][-1], stat.S_IRWXU, dir_fd=here)
            here = _step(here, levels[-1][-1])
            levels.append(os.listdir(here))
        else:
            os.unlink(levels[-1].pop(), dir_fd=here)
    os.close(here)
    os.rmdir(top)


def _step(here: int, name: str) -> int:
    there = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here)
    os.close(here)
    return there
