"""The disk for the guest's copies of "ro" and "rw" mounts. The host makes it empty, and never reads it."""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from ...errors import BackendUnavailableError, printable
from ...guest import trees
from ...plan import Plan
from . import cache, contents

_BLOCK = 4096
_BYTES_PER_INODE = 16384
_LEAST_ROOM = 1024**3
_SECONDS_UNTIL_ABANDONED = 3600


def make_disk(plan: Plan, until_launched: ExitStack) -> tuple[str, int] | None:
    """The path and size of a sparse file, if there are such mounts.

    It loses its name once the VMM has it, so that it goes when the VMM does.
    """
    binds = plan.granted_binds
    if not binds:
        return None
    sizes = [size for bind in binds for size in _sizes(bind.source, plan.mounts_beneath(bind.path))]
    room = max(plan.policy.limits.disk, _LEAST_ROOM)
    size = ((sum(sizes) + len(sizes) * _BLOCK) * 5 // 4 + room) // _BLOCK * _BLOCK
    path = _mirror_directory() / plan.id
    until_launched.callback(path.unlink, missing_ok=True)
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), 0o666)  # for the VMM's own id; the cache's directory keeps others out
        file.truncate(size)
    argv = [contents.tool("mke2fs", "e2fsprogs"), "-q", "-t", "ext4", "-m", "0", "-b", str(_BLOCK)]
    argv += [
        "-N",
        str(len(sizes) + room // _BYTES_PER_INODE),
        "-I",
        "256",
        "-E",
        "lazy_itable_init,nodiscard",
    ]
    argv += ["-O", "^has_journal,^resize_inode,^metadata_csum,uninit_bg", str(path)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False)
    if done.returncode:
        raise BackendUnavailableError(
            f"mke2fs could not make the disk for the mounts: {printable(os.fsdecode(done.stderr).strip())}",
            f"Free some space in {path.parent}, or set ISOLATE_CACHE to another directory.",
        )
    return str(path), size


def _mirror_directory() -> Path:
    directory = cache.directory() / "starting"
    directory.mkdir(exist_ok=True)
    for path in directory.iterdir():  # left by a caller that was killed in mid-start
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _SECONDS_UNTIL_ABANDONED:
                path.unlink()
    return directory


def _sizes(source: str, skipped: list[str]) -> list[int]:
    with contextlib.suppress(OSError):  # the first synchronisation reports it
        fd = trees.open_top(source)
        try:
            if not stat.S_ISDIR((top := os.fstat(fd)).st_mode):
                return [top.st_size]
            return [status.st_size for _, _, status in trees.walk(fd, set(skipped), lenient=True)]
        finally:
            os.close(fd)
    return []
