"""Finding which files have changed, since the start or a mark."""

from __future__ import annotations

import errno
import posixpath
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...plan.layout import Bind, Scratch, is_within
from ...shared import fingerprints, trees
from ...snapshots.places import NOT_FILES
from ..drivers.steps import Op, offload
from ..files import transfer
from . import marks
from .ignoring import ignorer

if TYPE_CHECKING:
    from ...plan import Plan
    from ..running import RunningSandbox


_Unseen = dict[str, tuple[object, ...]]


class Found(NamedTuple):
    added: list[str]
    changed: list[str]
    deleted: list[str]


def _unseen(survey: dict[str, Any]) -> _Unseen:
    marked = (fingerprints.UNSEEN,)
    return {path: value for path, value in survey.items() if type(value) is tuple and value[:1] == marked}


def _check_seen(before: _Unseen, now: _Unseen, is_ignored: Callable[[str], bool]) -> None:
    """Raise for a directory whose files cannot be compared, unless nothing in it can have changed."""
    for path in sorted(before.keys() | now.keys()):
        why = (now.get(path) or before[path])[1:]
        if is_ignored(f"{path}/") or (len(why) > 1 and before.get(path) == now.get(path)):
            continue
        if why == (errno.ENAMETOOLONG,):
            code, cause = errno.ENAMETOOLONG, f"is nested {trees.MAX_DEPTH} deep. Move it"
        elif path in now:
            code, cause = errno.EACCES, "cannot be read. Make it readable"
        else:
            code, cause = errno.EACCES, "could not be read at the start. Make it readable first"
        raise OSError(code, f"The changes are not known, since a directory {cause}, or `ignore` it", path)


def _is_on_root(plan: Plan, path: str) -> bool:
    return plan.policy.as_built and plan.layout.mount_at(path) is None


def _skipped(plan: Plan, top: str) -> list[str]:
    """What lies in a directory without being part of it. On the root, so do the files that we put there."""
    ours = [*NOT_FILES, *(entry.path for entry in plan.layout.entries if entry.kind != "directory")]
    within = (path for path in ours if _is_on_root(plan, top) and is_within(path, top))
    return [*plan.mounts_beneath(top), *(posixpath.relpath(path, top) for path in within)]


def _tops(plan: Plan) -> list[str]:
    """The workdir, the mounts in it, and the copies elsewhere."""
    workdir = plan.policy.workdir
    inner = [posixpath.join(workdir, path) for path in plan.mounts_beneath(workdir)]
    if workdir == "/":
        inner = [path for path in inner if not any(is_within(path, top) for top in NOT_FILES)]
    copies = (mount.target for mount in plan.policy.mounts if mount.mode == "copy")
    return list(dict.fromkeys([workdir, *inner, *copies]))


class ChangeTracker:
    """Compares each file's mode, size and times with those at the start or a mark. No content is read."""

    def __init__(self) -> None:
        self.at_start: dict[str, object] = {}
        # Set where the workdir is the image's as it was built, and may be too large to survey at each start.
        self._began: int | None = None
        self.began_on_host = 0
        # Each saves the next from copying everything again. By sandbox, since running copies share a tracker.
        self.last_marks: dict[str, marks.Mark] = {}

    def begin(self, running: RunningSandbox, *, restored: bool = False) -> Op[None]:
        self.began_on_host = time.time_ns()
        if _is_on_root(running.plan, running.plan.policy.workdir) and not restored:
            self._began = running.start_check.report.get("began", 0)
        # A workdir of the sandbox's own starts empty, so most starts have nothing to look at.
        if running.plan.grants or running.plan.image or restored:
            self.at_start = yield from self._survey(running, at_start=not restored)

    def beginning(self) -> tuple[dict[str, object], int | None, int]:
        """What `begin` has learnt, as plain data."""
        return self.at_start, self._began, self.began_on_host

    def begin_as(self, beginning: tuple[dict[str, object], int | None, int]) -> None:
        self.at_start, self._began, self.began_on_host = beginning

    def mark(self, running: RunningSandbox) -> Op[marks.Mark]:
        files, id = (yield from self._survey(running, at_start=False)), running.plan.id
        mark = self.last_marks[id] = yield from marks.take(running, self, files, self.last_marks.get(id))
        return mark

    def changes(
        self,
        running: RunningSandbox,
        unlisted: Mapping[str, int],
        since: marks.Mark | None,
        ignore: list[str],
    ) -> Op[Found]:
        """`unlisted` are directories in which the host's side of a mount may be behind, with the errno."""
        if since and since._owner is not self:
            raise ValueError("since: that mark is another sandbox's. Call mark() on this one.")
        plan, workdir = running.plan, running.plan.policy.workdir
        before = since._files if since else self.at_start
        now = yield from self._survey(running, at_start=False)
        behind: _Unseen = {
            path: (fingerprints.UNSEEN, code)
            for path, code in unlisted.items()
            if is_within(path, workdir) or is_within(workdir, path)
        }

        def compare(before: dict[str, object]) -> Found:
            is_ignored = ignorer(ignore, _tops(plan))
            if self._began is not None and not since:
                before = before | self._images_files(plan, now)
            _check_seen({}, behind, is_ignored)
            _check_seen(_unseen(before), _unseen(now), is_ignored)
            changed = {path for path in now.keys() & before.keys() if now[path] != before[path]}
            lists = now.keys() - before.keys(), changed, before.keys() - now.keys()
            return Found(*(sorted(path for path in paths if not is_ignored(path)) for paths in lists))

        return (yield from offload(lambda: compare(before)))

    def _images_files(self, plan: Plan, now: dict[str, object]) -> dict[str, object]:
        """The workdir's files at the start. One whose inode is older than that is still as it was."""
        top = plan.policy.workdir
        names = fingerprints.survey(f"{plan.image_root}{top}".rstrip("/"), set(_skipped(plan, top)))

        def at_start(path: str) -> object:
            match now.get(path):
                case (_, _, _, int(changed)) if changed < (self._began or 0):
                    return now[path]
            return None

        return {path: at_start(path) for path in (posixpath.join(top, name) for name in names if name)}

    def _needs_asking(self, plan: Plan, top: str, at_start: bool) -> bool:
        if isinstance(mount := plan.layout.mount_at(top), Scratch):
            return not (at_start and plan.starts_empty(mount))
        return _is_on_root(plan, top) and not at_start

    def _survey(self, running: RunningSandbox, *, at_start: bool) -> Op[dict[str, object]]:
        plan = running.plan
        user = "0" if plan.policy.allow_root else None
        found: dict[str, object] = {}
        for top in _tops(plan):
            mount, skipped = plan.layout.mount_at(top), _skipped(plan, top)
            files: Mapping[str, object] = {}
            if isinstance(mount, Bind):
                if mount.writable:  # read on the host, which is quicker and cannot be lied to
                    source = mount.source + top[len(mount.path) :]
                    files = yield from offload(lambda: fingerprints.survey(source, set(skipped)))  # noqa: B023
            elif self._needs_asking(plan, top, at_start):
                answer = yield from transfer.request(
                    running, {"action": "fingerprints", "path": top, "skipped": skipped}, user=user
                )
                with transfer.checking_reply(running):
                    files = fingerprints.unpack(answer)
            prefix = posixpath.join(top, "")
            found.update({prefix + name if name else top: value for name, value in files.items()})
        return found
