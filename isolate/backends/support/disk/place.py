"""One sandbox's folder in the cache. It is locked while in use, so one that is not locked is a leftover."""

from __future__ import annotations

import contextlib
import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

from ....errors import BackendUnavailableError, SandboxError
from ....host import caller
from ....host.locks import locked
from ....host.paths import cache_directory
from ....linux import mounts
from ....linux.disk_usage import remove_tree
from ....plan import Plan
from ....plan.storage import room_in_memory
from .fallback import in_memory_instead

MOVE_THE_CACHE = "Set ISOLATE_CACHE to a directory on another disk."

# Folders that a sweep need not try: our own, and those that have resisted one.
_spared: set[str] = set()


def checked(plan: Plan) -> Plan:
    """The plan as the cache's file system can carry it out. Call it before anything else here."""
    if not plan.on_disk:
        return plan
    parent = _parent()
    _sweep(parent)
    if mounts.is_in_memory(os.fspath(parent)):
        return in_memory_instead(plan, f"the cache {parent.parent} is itself in memory", MOVE_THE_CACHE)
    check_room(plan, parent, MOVE_THE_CACHE)
    return plan


def check_room(plan: Plan, directory: Path, how_to_move: str) -> None:
    """Nothing is reserved, so that many sandboxes can share a disk that few of them fill."""
    limits, free = plan.policy.limits, _free(directory)
    if free >= limits.disk:
        return
    cause = (
        f"The host's disk is too full for limits.disk ({limits.disk / 2**20:g} MiB): {directory} has "
        f"{free >> 20} MiB free."
    )
    remedy = f"Free some space there, or lower limits.disk. {how_to_move}"
    # A huge limit may only be meant to lift it. That is refused only where memory would give more.
    if plan.policy.storage or limits.memory is None or free < room_in_memory(limits):
        raise BackendUnavailableError(cause, remedy)
    caller.warn(f"{cause} {remedy}")


def make(id: str, cleanup: ExitStack) -> tuple[str, int]:
    """A new folder until `cleanup` closes, and the descriptor that holds its lock."""
    parent = _parent()
    path = os.path.join(parent, id)
    with locked(parent):
        os.mkdir(path, 0o700)
        try:
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except BaseException:
            os.rmdir(path)
            raise
        _spared.add(id)
        cleanup.callback(_spared.discard, id)
        cleanup.callback(os.close, lock)
        cleanup.callback(_remove, path)
        fcntl.flock(lock, fcntl.LOCK_EX)
    return path, lock


def _sweep(parent: Path) -> None:
    for name in set(os.listdir(parent)) - _spared:
        with contextlib.suppress(OSError), ExitStack() as held:
            with locked(parent):  # or it might be so new that it is not locked yet
                held.enter_context(locked(parent / name, wait=False))
            try:
                _remove(os.path.join(parent, name))
            except (OSError, SandboxError) as error:
                _spared.add(name)
                caller.warn(f"The files of a sandbox that has gone remain in {parent / name}: {error}")


def _remove(path: str) -> None:
    try:
        remove_tree(path)
    except FileNotFoundError:
        pass
    except PermissionError:
        from ....images.owned_helper import remove_with_subordinate_ids

        remove_with_subordinate_ids(path)


def _parent() -> Path:
    parent = cache_directory() / "disks"
    parent.mkdir(0o700, exist_ok=True)
    return Path(os.path.realpath(parent))


def _free(directory: Path) -> int:
    status = os.statvfs(directory)
    return status.f_bavail * status.f_frsize if status.f_favail or not status.f_files else 0
