"""What the sandbox has done to its files."""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from ...plan.layout import Bind, Scratch, is_within
from ...shared import Violation, fingerprints, trees
from ...snapshots.places import NOT_FILES
from ..drivers.steps import Op, offload
from . import transfer

if TYPE_CHECKING:
    from ...plan import Plan
    from ..running import RunningSandbox


@attrs.frozen
class Changes:
    """What `changes()` found, as sorted, absolute paths in the sandbox. It is false if there are none."""

    added: list[str]
    changed: list[str]
    deleted: list[str]

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.deleted)


def _stays_beneath(name: str) -> bool:
    """A caller may well apply the changes to a directory of its own."""
    return not name or (trees.is_path(name) and {"", ".", ".."}.isdisjoint(name.split("/")))


def _unseen(survey: dict[str, Any]) -> dict[str, tuple[object, ...]]:
    marked = (fingerprints.UNSEEN,)
    return {path: value for path, value in survey.items() if type(value) is tuple and value[:1] == marked}


def _check_seen(before: dict[str, tuple[object, ...]], now: dict[str, tuple[object, ...]]) -> None:
    """Raise for a directory whose files cannot be compared, unless nothing in it can have changed."""
    for path in sorted(before.keys() | now.keys()):
        why = (now.get(path) or before[path])[1:]
        if len(why) > 1 and before.get(path) == now.get(path):
            continue
        if why == (errno.ENAMETOOLONG,):
            code, cause = errno.ENAMETOOLONG, f"is nested {trees.MAX_DEPTH} deep. Move it"
        elif path in now:
            code, cause = errno.EACCES, "cannot be read. Make it readable"
        else:
            code, cause = errno.EACCES, "could not be read at the start. Make it readable first"
        raise OSError(code, f"The changes are not known, since a directory {cause}, or `exclude` it", path)


def _is_on_root(plan: Plan, path: str) -> bool:
    return plan.policy.as_built and plan.layout.mount_at(path) is None


def _skipped(plan: Plan, top: str) -> list[str]:
    """What lies in a directory without being part of it. On the root, so do the files that we put there."""
    ours = [*NOT_FILES, *(entry.path for entry in plan.layout.entries if entry.kind != "directory")]
    within = (path for path in ours if _is_on_root(plan, top) and is_within(path, top))
    return [*plan.mounts_beneath(top), *(posixpath.relpath(path, top) for path in within)]


class ChangeTracker:
    """Compares each file's mode, size and times with those at the start. No content is read."""

    def __init__(self) -> None:
        self._at_start: dict[str, object] = {}
        # Set where the workdir is the image's as it was built, and may be too large to survey at each start.
        self._began: int | None = None

    def begin(self, running: RunningSandbox, *, restored: bool = False) -> Op[None]:
        if _is_on_root(running.plan, running.plan.policy.workdir) and not restored:
            self._began = running.start_check.report.get("began", 0)
        # A workdir of the sandbox's own starts empty, so most starts have nothing to look at.
        if running.plan.grants or running.plan.image or restored:
            self._at_start = yield from self._survey(running, at_start=not restored)

    def changes(self, running: RunningSandbox, unlisted: Mapping[str, int]) -> Op[Changes]:
        """`unlisted` are directories in which the host's side of a mount may be behind, with the errno."""
        workdir = running.plan.policy.workdir
        _check_seen(
            {},
            {
                path: (fingerprints.UNSEEN, code)
                for path, code in unlisted.items()
                if is_within(path, workdir) or is_within(workdir, path)
            },
        )
        before, now = self._at_start, (yield from self._survey(running, at_start=False))
        if self._began is not None:
            before = before | (yield from offload(lambda: self._images_files(running.plan, now)))
        _check_seen(_unseen(before), _unseen(now))
        return Changes(
            added=sorted(now.keys() - before.keys()),
            changed=sorted(path for path in now.keys() & before.keys() if now[path] != before[path]),
            deleted=sorted(before.keys() - now.keys()),
        )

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
        plan, workdir = running.plan, running.plan.policy.workdir
        inner = [posixpath.join(workdir, path) for path in plan.mounts_beneath(workdir)]
        if workdir == "/":
            inner = [path for path in inner if not any(is_within(path, top) for top in NOT_FILES)]
        copies = (mount.target for mount in plan.policy.mounts if mount.mode == "copy")
        user = "0" if plan.policy.allow_root else None
        found: dict[str, object] = {}
        for top in dict.fromkeys([workdir, *inner, *copies]):
            mount, skipped = plan.layout.mount_at(top), _skipped(plan, top)
            files: object = {}
            if isinstance(mount, Bind):
                if mount.writable:  # read on the host, which is quicker and cannot be lied to
                    source = mount.source + top[len(mount.path) :]
                    files = yield from offload(lambda: fingerprints.survey(source, set(skipped)))  # noqa: B023
            elif self._needs_asking(plan, top, at_start):
                files = yield from transfer.request(
                    running, {"action": "fingerprints", "path": top, "skipped": skipped}, user=user
                )
            if not isinstance(files, dict) or not all(map(_stays_beneath, files)):
                with transfer.checking_reply(running):
                    raise Violation("a survey of files is malformed, or names a path outside its directory")
            found.update((posixpath.join(top, name) if name else top, value) for name, value in files.items())
        return found
