"""The disk for the guest's copies of "ro" and "rw" mounts. The host makes it empty, and never mounts it."""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
from contextlib import ExitStack
from typing import NamedTuple

from ...errors import BackendUnavailableError, printable
from ...plan import Plan
from ...plan.layout import Bind
from ...shared import lock_keeping, trees
from ..support.checkpoint_files import copy_sparsely
from . import contents, temporary_files
from .spec import MIRROR

_BLOCK = 4096
_BYTES_PER_INODE = 16384
_LEAST_ROOM = 1024**3


class Room(NamedTuple):
    size: int
    files: int

    @classmethod
    def needed_by(cls, plan: Plan) -> Room | None:
        binds = plan.granted_binds
        if not binds:
            return None
        sizes = [size for bind in binds for size in _sizes(bind.source, plan.mounts_beneath(bind.path))]
        spare = max(plan.policy.limits.disk, _LEAST_ROOM)
        size = ((sum(sizes) + len(sizes) * _BLOCK) * 5 // 4 + spare) // _BLOCK * _BLOCK
        return cls(size, len(sizes) + spare // _BYTES_PER_INODE)

    def will_do_for(self, needed: Room) -> bool:
        """A template's disk is not made anew for every file that a source has gained."""
        return needed.size <= self.size * 1.02 and needed.files <= self.files * 1.02


def make_disk(id: str, room: Room, until_launched: ExitStack) -> Bind:
    path = temporary_files.make(id, until_launched, room.size)
    argv = [contents.tool("mke2fs", "e2fsprogs"), "-q", "-t", "ext4", "-m", "0", "-b", str(_BLOCK)]
    argv += ["-N", str(room.files), "-I", "256", "-E", "lazy_itable_init,nodiscard"]
    argv += ["-O", "^has_journal,^resize_inode,^metadata_csum,uninit_bg", path]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False)
    if done.returncode:
        raise BackendUnavailableError(
            f"mke2fs could not make the disk for the mounts: {printable(os.fsdecode(done.stderr).strip())}",
            f"Free some space in {os.path.dirname(path)}, or set ISOLATE_CACHE to another directory.",
        )
    return Bind(MIRROR, path, False, writable=True)


def copy_disk(id: str, saved: Bind, until_launched: ExitStack) -> Bind:
    path = temporary_files.make(id, until_launched)
    with open(saved.source, "rb") as source, open(path, "wb") as target:
        copy_sparsely(source.fileno(), target.fileno(), os.fstat(source.fileno()).st_size)
    return Bind(MIRROR, path, False, writable=True)


def _sizes(source: str, skipped: list[str]) -> list[int]:
    with contextlib.suppress(OSError):  # the first synchronisation reports it
        fd = trees.open_top(source)
        try:
            if not stat.S_ISDIR((top := os.fstat(fd)).st_mode):
                return [top.st_size]
            return [status.st_size for _, _, status in trees.walk(fd, set(skipped), lenient=True)]
        finally:
            lock_keeping.close(fd)
    return []
