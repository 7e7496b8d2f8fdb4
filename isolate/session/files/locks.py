"""Warning of databases that an "rw" mount shares without their locks. Two writers would lose rows."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ...errors import printable
from ...host import caller
from ...plan import Plan
from ...plan.hard_links import regular_files
from ...shared import lock_keeping, trees

_SQLITE, _WAL_VERSIONS, _SMALLEST_PAGE = b"SQLite format 3\0", b"\2\2", 512
_LOCKED_FILE = re.compile(r" ([0-9a-f]+):([0-9a-f]+):(\d+) ")
_MOST_NAMED = 5


def warn_of_databases(plan: Plan, *, shares_locks: bool) -> None:
    """Without `shares_locks`, the guest and the host do not see each other's. It blocks."""
    for grant in plan.grants:
        source = grant.mount.source
        is_file = not source.is_dir()
        if grant.mount.mode != "rw" or (shares_locks and not is_file):
            continue
        locked = set() if shares_locks else _locked_files()
        busy = {
            str(source / path)
            for path, status in regular_files(source, "", {*grant.hidden, *grant.protected})
            if (status.st_dev, status.st_ino) in locked or _is_wal_database(source / path, status)
        }
        found = sorted(busy - {f"{path}-shm" for path in busy})
        if not found:
            continue
        named = ", ".join(found[:_MOST_NAMED]) + (", ..." if len(found) > _MOST_NAMED else "")
        if shares_locks:
            why = "A mount of one file does not share the log that SQLite keeps beside it"
            remedy = "Mount its directory"
        else:
            why = "On this backend, the sandbox and the host do not see each other's file locks"
            remedy = "Let only one side have it open at a time"
        caller.warn(
            printable(
                f"{why}, so a database that both have open can lose rows or be corrupted: {named}. "
                f"{remedy}, `exclude` it, or use mode='copy'."
            )
        )


def _is_wal_database(path: Path, status: os.stat_result) -> bool:
    if not status.st_size or status.st_size % _SMALLEST_PAGE:
        return False
    try:
        fd = trees.open_to_read(str(path), None)
        try:
            header = os.read(fd, 20)
        finally:
            lock_keeping.close(fd)
    except OSError:
        return False
    return header.startswith(_SQLITE) and header.endswith(_WAL_VERSIONS)


def _locked_files() -> set[tuple[int, int]]:
    try:
        rows = _LOCKED_FILE.findall(Path("/proc/locks").read_text())
    except (FileNotFoundError, PermissionError):
        return set()
    return {(os.makedev(int(major, 16), int(minor, 16)), int(inode)) for major, minor, inode in rows}
