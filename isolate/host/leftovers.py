"""What a killed caller, or a power cut, leaves: marked with its owner's stamp, for a later start to sweep.

Nothing is swept unless its stamp proves that the owner has gone. So what belongs to another user, machine or
PID namespace stays, and so does whatever has no stamp.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator

# A link, since its target is written in the same step as its name.
MARK = ".isolate-owner"

_VERSION = "1"
_PREFIX = "isolate-work-"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


@functools.cache
def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except (FileNotFoundError, PermissionError):
        return ""


def stamp() -> str:
    """This process, as version:machine and user:boot:PID namespace:pid. Empty where /proc cannot tell."""
    if sys.platform != "linux" or not _read(_BOOT_ID):
        return ""
    home = os.fsencode(f"{os.uname().nodename} {_read('/etc/machine-id')} {os.geteuid()}")
    boot, namespace = _read(_BOOT_ID), os.stat("/proc/self/ns/pid").st_ino
    return f"{_VERSION}:{hashlib.sha256(home).hexdigest()[:16]}:{boot}:{namespace}:{os.getpid()}"


def is_from_earlier_boot(found: str) -> bool:
    ours, theirs = stamp().split(":"), found.split(":")
    return len(ours) == len(theirs) == 5 and ours[:2] == theirs[:2] and ours[2] != theirs[2]


def is_orphaned(found: str) -> bool:
    (ours, _, _), (theirs, _, pid) = stamp().rpartition(":"), found.rpartition(":")
    has_exited = bool(ours) and ours == theirs and pid.isdigit() and not os.path.exists(f"/proc/{pid}")
    return has_exited or is_from_earlier_boot(found)


def mark(directory: str) -> None:
    if owner := stamp():
        with contextlib.suppress(PermissionError):  # a file system without links
            os.symlink(owner, os.path.join(directory, MARK))


def sweep(
    parent: str,
    prefix: str,
    *,
    is_over: Callable[[str], bool] = is_orphaned,
    may_own: Callable[[int], bool] = lambda uid: uid == os.geteuid(),
    remove: Callable[[str], object] = shutil.rmtree,
) -> None:
    """Remove the marked directories in `parent` whose owner has gone. What resists is left for next time."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix):
                path = os.path.join(parent, name)
                with contextlib.suppress(OSError):
                    owner, status = os.readlink(os.path.join(path, MARK)), os.lstat(path)
                    if stat.S_ISDIR(status.st_mode) and may_own(status.st_uid) and is_over(owner):
                        remove(path)


_sweep_once = functools.cache(sweep)


def name_in(parent: str | os.PathLike[str], name: str) -> str:
    return os.path.join(parent, _PREFIX + name)


def make_directory(parent: str | os.PathLike[str], name: str = "") -> str:
    """Like `mkdtemp`, but marked. The first in each `parent` sweeps it. A `name` has to be unguessable."""
    _sweep_once(os.fspath(parent), _PREFIX)
    path = name_in(parent, name or secrets.token_hex(4))
    os.mkdir(path, 0o700)
    try:
        mark(path)
    except BaseException:
        remove_directory(path)
        raise
    return path


def remove_directory(path: str, *names: str) -> None:
    """For one that holds no more than its mark and these files. Unlike `rmtree`, it needs no descriptor."""
    for name in (*names, MARK):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(path, name))
    os.rmdir(path)


@contextlib.contextmanager
def temporary_directory(parent: str | os.PathLike[str]) -> Iterator[str]:
    path = make_directory(parent)
    try:
        yield path
    finally:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path)
