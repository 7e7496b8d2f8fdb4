"""Starting from a snapshot. The file is hostile, and the restorer's policy says where it may write."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from ...errors import InstallError, SnapshotError, printable
from ...host import caller
from ...plan import Plan, proxy_settings
from ...plan.layout import Scratch, ancestors, is_within
from ...plan.skeleton import SANDBOX_ID
from ...shared import frames, plain, trees
from ...shared.messages import RestoreTask, SavedFile
from ...snapshots.archive import Defect, Member, Reader, as_bytes
from ...snapshots.excluded import Excluded
from ...snapshots.places import NOT_FILES, Places
from ..calls.exchange import Feed
from ..drivers.steps import Op
from ..running import RunningSandbox
from . import transfer

_PAGE = 4096
_MORE_ROOM = "Raise limits.disk and limits.memory"
_EMPTIED: SavedFile = {
    "path": b"",
    "kind": "emptied",
    "mode": 0,
    "uid": None,
    "gid": None,
    "modified": 0,
    "size": 0,
    "target": b"",
}


class Restoration:
    """Making one reads all of the file, so that a bad one is refused before anything starts.

    A path is a snapshot of any sandbox, so what this one's mounts exclude is left out. An open file is a
    fork's, and what it has under such a name is the sandbox's own work.

    Attributes:
        replaced: The targets of the "copy" mounts that the snapshot fills instead of their sources.
    """

    def __init__(self, source: str | IO[bytes], plan: Plan, cleanup: contextlib.ExitStack) -> None:
        self._title = f"the snapshot {source}" if isinstance(source, str) else "the snapshot"
        self._plan = plan
        self._places = Places(plan)
        self._mounts = {mount.path: mount for mount in plan.layout.mounts}
        self._fixed = {path for point in self._mounts for path in (point, *ancestors(point))}
        self.has_packages = False
        self._excluded = Excluded(plan)
        may_hide = isinstance(source, str) and any(m.exclude for m in plan.policy.mounts if m.mode == "copy")
        with self._explained():
            if isinstance(source, str):
                source = cleanup.enter_context(open(trees.open_regular(source, os.O_RDONLY), "rb"))  # noqa: SIM115
            self._file = source
            reader = self._reader()
            self._manifest = reader.manifest
            self._check_image(plan)
            if may_hide:
                members = reader.members()
                self._excluded.find(
                    (self._places.path_of(m.name), m.kind, self._leads_to(m)) for m in members
                )
                reader = self._reader()
            for _ in self._records(reader):
                pass
        self.replaced = set(map(self._places.path_of, self._manifest.copies))

    def carry_out(self, running: RunningSandbox) -> Op[None]:
        plan = running.plan
        user = "0" if plan.policy.allow_root else None
        with self._explained():
            self._check_image(plan)
            feed = Feed(self._frames(plan), blocks=True)
            task: RestoreTask = {"action": "restore", "path": "/", "mount_points": list(self._mounts)}
            try:
                stripped = yield from transfer.request(running, task, user=user, feed=feed)
            except OSError as error:
                remedy = f". {_MORE_ROOM}" if error.errno in transfer.OUT_OF_ROOM else ""
                raise Defect(f"cannot be put in place: {error}{remedy}") from None
            if self.has_packages:
                from ..installs.restored import adopt

                yield from adopt(running)
        if hidden := sorted(self._excluded.paths):
            transfer.warn_left_out(hidden, self._title, "a mount excludes them")
        if stripped := transfer.checked_names(running, stripped):
            names = printable(", ".join(name[:200] for name in stripped[:10]))
            caller.warn(
                f"This sandbox may not set set-id bits or file capabilities, so these lost theirs: {names}"
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Defect as defect:
            raise SnapshotError(printable(f"restore: {self._title} {defect}.")) from None
        except InstallError as error:
            raise SnapshotError(
                f"restore: {self._title} has packages that do not work here. {error}"
            ) from None
        except OSError as error:
            raise SnapshotError(f"restore: cannot read {self._title}: {error.strerror}.") from None

    def _reader(self) -> Reader:
        self._file.seek(0)
        return Reader(self._file)

    def _check_image(self, plan: Plan) -> None:
        """An image's id is known only once the backend has unpacked it."""
        saved = self._manifest
        differs = saved.image_id and plan.image_id and saved.image_id != plan.image_id
        workdir = saved.places["workdir"]
        if saved.image is not None and saved.as_built != plan.policy.as_built:
            raise Defect(f"holds changes to an image that ran with as_built={saved.as_built}. Give that")
        if saved.image is not None and (plan.image is None or differs or workdir != plan.policy.workdir):
            identity = f" ({saved.image_id[:100]})" if saved.image_id else ""
            raise Defect(
                f"holds changes to the image {saved.image[:500]!r}{identity}, with the workdir "
                f"{workdir[:500]!r}. Give that `image` and `workdir`"
            )

    def _frames(self, plan: Plan) -> Iterator[bytes]:
        """Every check is made again, since the file may have been rewritten meanwhile."""
        reader = self._reader()
        if reader.manifest != self._manifest:
            raise Defect("changed while it was being read")
        for mount in plan.layout.mounts:
            is_copy = any(copy.target == mount.path for copy in plan.policy.mounts)
            is_filled = isinstance(mount, Scratch) and not is_copy and not plan.starts_empty(mount)
            if is_filled and mount.path in self.replaced:
                yield _message({**_EMPTIED, "path": as_bytes(mount.path)})
        for record in self._records(reader):
            yield _message(record)
            yield from (frames.pack(frames.DATA, payload=data) for data in reader.content())

    def _records(self, reader: Reader) -> Iterator[SavedFile]:
        # Files in a directory of the host take none of the sandbox's memory.
        room = self._plan.policy.limits.disk if self._plan.own_root else self._plan.storage_size
        used = 0
        for member in reader.members():
            path = self._places.path_of(member.name)
            if path in self._excluded or path == "/":
                continue
            used += -(-member.size // _PAGE) * _PAGE
            if used > room:
                raise Defect(
                    f"needs more than the {room:,} bytes that this sandbox has for files. {_MORE_ROOM}"
                )
            if member.kind == "directory" and path in self._fixed and not self._is_writable(path):
                continue  # it is there already, and is not the sandbox's to change
            self._check_place(path, member.kind)
            self.has_packages |= member.name.startswith("packages/")
            uid, gid = self._owner(member, path)
            yield {
                "path": as_bytes(path),
                "kind": member.kind,
                "mode": member.mode,
                "modified": member.modified,
                "size": member.size,
                "target": as_bytes(self._target(member)),
                "uid": uid,
                "gid": gid,
                "capabilities": bytes.fromhex(member.capabilities) if self._plan.built else b"",
            }

    def _is_writable(self, path: str) -> bool:
        holder = next((self._mounts[step] for step in (path, *ancestors(path)) if step in self._mounts), None)
        if holder is None:
            return self._plan.has_writable_root and not any(is_within(path, top) for top in NOT_FILES)
        return isinstance(holder, Scratch) and holder.path != proxy_settings.DIRECTORY

    def _check_place(self, path: str, kind: str) -> None:
        if not self._is_writable(path):
            raise Defect(
                f"has {path[:500]!r}, which is not among this sandbox's own writable files. Give it the "
                "`allow_root`, `workdir` and 'copy' mounts of the sandbox that was saved, and no 'ro' or "
                "'rw' mount there"
            )
        mount = self._mounts.get(path)
        if path in self._fixed and kind != ("file" if mount and not mount.is_directory else "directory"):
            raise Defect(f"would replace {path[:500]!r}, which this sandbox's mounts need. Move that mount")

    def _leads_to(self, member: Member) -> str:
        if member.kind == "hardlink":
            return self._places.path_of(member.target)
        return self._places.moved(member.target, self._manifest.places)

    def _target(self, member: Member) -> str:
        target = self._leads_to(member)
        if member.kind == "hardlink":
            self._check_place(target, "hardlink")
        return target

    def _owner(self, member: Member, path: str) -> tuple[int | None, int | None]:
        is_package = is_within(path, self._plan.package_directory)
        if self._plan.policy.allow_root:
            # As after an install, `sandbox` must not be able to change what root then runs.
            if is_package:
                return 0, 0
            if self._manifest.as_built:
                return member.uid, member.gid
            uid, gid = self._plan.user
            return (
                uid if member.uid == SANDBOX_ID else member.uid,
                gid if member.gid == SANDBOX_ID else member.gid,
            )
        if not is_package and (member.uid, member.gid) != (SANDBOX_ID, SANDBOX_ID):
            raise Defect(f"has {path[:500]!r}, which belongs to another user or group. Give allow_root=True")
        return None, None


def _message(record: SavedFile) -> bytes:
    return frames.pack(frames.MESSAGE, payload=plain.encode(record))
