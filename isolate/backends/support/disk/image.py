"""A sandbox's disk as one sparse file, and the empty ext4 that goes in it."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack

from ....errors import BackendUnavailableError, printable
from ....linux.sparse import pieces_with_data
from ....plan import Plan
from ....shared import libc
from . import place

# The files end with the sandbox, so nothing has to survive a crash.
MOUNT_OPTIONS = ("noinit_itable", "nobarrier", "no_prefetch_block_bitmaps")

_FEATURES = "none,extent,dir_index,dir_nlink,filetype,ext_attr,extra_isize,large_file,huge_file,flex_bg"
_LAZILY = "uninit_bg,sparse_super,sparse_super2"
_BYTES_PER_INODE, _INODE_SIZE = 8192, 256
_LEAST_INODES, _MOST_INODES = 4096, 2**30
_BLOCK = 4096
_SMALL, _SMALL_BLOCK = 16 * 2**20, 1024
_LARGEST = 15 * 2**40
_NEARLY_FULL = 4 * 2**20


def make(id: str, until_launched: ExitStack) -> str:
    """An empty file, which loses its name when `until_launched` closes."""
    path = f"{place.make(id, until_launched)[0]}/image"
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), 0o666)  # for the runtime's own id; the folder keeps others out
    return path


def mke2fs() -> str | None:
    return shutil.which("mke2fs", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


def make_ext4(plan: Plan, until_launched: ExitStack) -> str:
    path = make(plan.id, until_launched)
    host = os.statvfs(path)
    size, blocks = _empty_ext4(min(plan.storage_size, host.f_blocks * host.f_frsize, _LARGEST))
    with open(path, "r+b") as file:
        file.truncate(size)
        for offset, block in blocks:
            file.seek(offset)
            file.write(block)
    return path


@functools.lru_cache(maxsize=4)
def _empty_ext4(room: int) -> tuple[int, list[tuple[int, bytes]]]:
    """Its size, and those of its blocks that are not zeros. To run mke2fs takes longer than a whole start."""
    inodes = min(max(room // _BYTES_PER_INODE, _LEAST_INODES), _MOST_INODES)
    size = (room + inodes * _INODE_SIZE) // _BLOCK * _BLOCK
    fd = libc.memfd_create("ext4")
    try:
        os.ftruncate(fd, size)
        argv = [mke2fs() or "mke2fs", "-q", "-F", "-m", "0", "-N", str(inodes), "-I", str(_INODE_SIZE)]
        argv += ["-b", str(_SMALL_BLOCK if room < _SMALL else _BLOCK), "-O", f"{_FEATURES},{_LAZILY}"]
        argv += ["-E", "lazy_itable_init,nodiscard,num_backup_sb=0", f"/proc/self/fd/{fd}"]
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, env={}, pass_fds=[fd], check=False
        )
        if done.returncode:
            raise BackendUnavailableError(
                f"mke2fs could not make the sandbox's disk: {printable(os.fsdecode(done.stderr).strip())}",
                "Install e2fsprogs 1.43 or later, or pass storage='memory'.",
            )
        return size, list(pieces_with_data(fd, size, _BLOCK))
    finally:
        os.close(fd)


def fault_of(path: str) -> Callable[[], str]:
    """For `Guest.disk_fault`. A write that finds no room beneath an image is lost without a word."""
    parent = os.path.dirname(os.path.dirname(path))  # it stays when the image has lost its name

    def fault() -> str:
        try:
            host = os.statvfs(parent)
        except FileNotFoundError:  # the cache was deleted, which an image without a name outlives
            return ""
        if host.f_bavail * host.f_frsize > _NEARLY_FULL:
            return ""
        return (
            f"the host's disk filled up beneath its files, in {printable(parent)}. Free some space there, "
            "or set ISOLATE_CACHE to a directory on another disk"
        )

    return fault
