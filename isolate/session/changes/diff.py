"""Gathering both sides of each changed file, for a patch. Git is never run."""

from __future__ import annotations

import errno
import os
import posixpath
import stat
from typing import TYPE_CHECKING

from ...errors import printable
from ...plan.layout import ancestors, is_within
from ...shared import lock_keeping, trees
from ..drivers.steps import Op, offload
from .contents import LARGEST_FILE, Kept, fetch
from .marks import Mark, shown
from .patch import Patch, Version

if TYPE_CHECKING:
    from ...plan import Plan
    from ..running import RunningSandbox
    from .tracker import ChangeTracker, Found

_ROOM = 256 << 20
# It has gone since it was listed, or is a special file, which a patch cannot hold.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL)


def diff(
    running: RunningSandbox, tracker: ChangeTracker, found: Found, since: Mark | None, directory: str | None
) -> Op[str]:
    plan = running.plan
    top = posixpath.normpath(posixpath.join(plan.policy.workdir, directory or ""))
    paths = shown(running, sorted([*found.added, *found.changed, *found.deleted]))
    outside = {path for path in paths if path == top or not is_within(path, top)}
    if outside and directory is None:
        raise ValueError(
            f"diff: {printable(min(outside)[:200])} has changed, and lies outside the workdir. Give the "
            "directory that the patch is for, as in diff('/repo')."
        )
    paths = [path for path in paths if path not in outside]
    added, deleted = set(found.added), set(found.deleted)
    now = yield from fetch(running, [path for path in paths if path not in deleted], _ROOM)

    def before(path: str) -> Version | None:
        if path in added:
            return None
        return _version(path, since._kept[path]) if since else _original(plan, tracker, path)

    def write() -> str:
        patch, room = Patch(), _ROOM
        for path in paths:
            old = before(path)
            if (room := room - len(old.content if old else b"")) < 0:
                raise _failure(errno.EFBIG, path)
            patch.add(posixpath.relpath(path, top), old, _version(path, now.get(path, errno.ENOENT)))
        return patch.text.getvalue()

    return (yield from offload(write))


def _version(path: str, content: Kept | int) -> Version | None:
    if isinstance(content, Kept):
        return Version(content.mode, content.read())
    if content in _ABSENT:
        return None
    raise _failure(content, path)


def _failure(code: int, path: str) -> OSError:
    if code == errno.EFBIG:
        limits = f"no file over {LARGEST_FILE >> 20} MiB, and {_ROOM >> 20} MiB in all"
        return OSError(code, f"A patch holds {limits}. Name this one in `ignore`", path)
    return OSError(code, f"A patch needs this file ({os.strerror(code)}). Name it in `ignore`", path)


def _original(plan: Plan, tracker: ChangeTracker, path: str) -> Version | None:
    """A file as it was at the start. No start pays for a copy, so it is read where it came from."""
    source, copied = _source(plan, path), tracker.at_start.get(path)
    try:
        if source:
            parent = trees.reach(os.path.dirname(source))
            try:
                name = os.path.basename(source)
                status = os.stat(name, dir_fd=parent, follow_symlinks=False)
                mode = status.st_mode if copied is None else _mode_of_copy(copied, status, tracker)
                if mode is not None:
                    return _read(parent, name, mode, status.st_size, path)
            finally:
                os.close(parent)
    except (FileNotFoundError, NotADirectoryError):
        pass
    raise OSError(
        errno.ENODATA,
        "What this file held at the start is no longer on the host. Call mark() before the work, and give "
        "that as `since`",
        path,
    )


def _source(plan: Plan, path: str) -> str | None:
    grants = [grant for grant in plan.grants if is_within(path, grant.mount.target)]
    if not grants:
        return plan.image_root and plan.image_root + path
    grant = max(grants, key=lambda grant: len(grant.mount.target))
    hidden = {posixpath.join(grant.mount.target, name) for name in grant.hidden}
    is_shown = grant.mount.mode == "copy" and hidden.isdisjoint((path, *ancestors(path)))
    return grant.host_path(path) if is_shown else None


def _mode_of_copy(fingerprint: object, status: os.stat_result, tracker: ChangeTracker) -> int | None:
    """None unless the host's file has the copy's content. A restored copy may have a mode of its own."""
    match fingerprint:
        case (int(mode), size, int(modified), _) if stat.S_IFMT(mode) == stat.S_IFMT(status.st_mode):
            # Some file systems keep whole seconds, and a link is made anew.
            same_time = stat.S_ISLNK(mode) or modified // 10**9 == status.st_mtime_ns // 10**9
            if same_time and size == status.st_size and status.st_ctime_ns <= tracker.began_on_host:
                return mode
    return None


def _read(parent: int, name: str, mode: int, size: int, path: str) -> Version | None:
    if stat.S_ISLNK(mode):
        return Version(mode, os.fsencode(os.readlink(name, dir_fd=parent)))
    if not stat.S_ISREG(mode):
        return None
    if size > LARGEST_FILE:
        raise _failure(errno.EFBIG, path)
    fd = trees.open_to_read(name, parent)
    try:
        return Version(mode, os.pread(fd, size, 0))
    finally:
        lock_keeping.close(fd)
