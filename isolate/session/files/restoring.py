"""Starting from a snapshot. The file is hostile, and the restorer's policy says where it may write."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterator

from ...errors import InstallError, SnapshotError, printable
from ...host import caller
from ...plan import Plan, proxy_settings
from ...plan.layout import Scratch, ancestors, is_within
from ...plan.skeleton import SANDBOX_ID
from ...shared import frames, trees
from ...shared.messages import RestoreTask
from ...shared.saved import NO_ID, pack
from ...snapshots.archive import Defect, Manifest, Member, Reader, as_bytes
from ...snapshots.excluded import Excluded
from ...snapshots.places import NOT_FILES, Places
from ..calls.exchange import Feed
from ..drivers.steps import Op
from ..running import RunningSandbox
from . import transfer

_PAGE = 4096
_MORE_ROOM = "Raise limits.disk and limits.memory"


class Restoration(abc.ABC):
    """Puts members in place, wherever they come from.

    Attributes:
        replaced: The targets of the "copy" mounts that the snapshot fills instead of their sources.
    """

    def __init__(self, title: str, plan: Plan) -> None:
        self._title = title
        self._plan = plan
        self._places = Places(plan)
        self._mounts = {mount.path: mount for mount in plan.layout.mounts}
        self._fixed = {path for point in self._mounts for path in (point, *ancestors(point))}
        self.has_packages = False
        self._excluded = Excluded(plan)
        # Files in a directory of the host take none of the sandbox's memory.
        self._room = plan.policy.limits.disk if plan.own_root else plan.storage_size
        self._used = 0
        self._package_directory = plan.package_directory
        self._writable: str | None = None  # the directory in which a file was last found to be

    def _begin(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._check_image(self._plan)
        self.replaced = set(map(self._places.path_of, manifest.copies))

    @abc.abstractmethod
    def _feed(self, plan: Plan) -> Feed:
        """The frames of `_emptying`, and then each member's record and content."""

    def carry_out(self, running: RunningSandbox) -> Op[None]:
        plan = running.plan
        user = "0" if plan.policy.allow_root else None
        with self._explained():
            self._check_image(plan)
            feed = self._feed(plan)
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

    def _emptying(self, plan: Plan) -> Iterator[bytes]:
        for mount in plan.layout.mounts:
            is_copy = any(copy.target == mount.path for copy in plan.policy.mounts)
            is_filled = isinstance(mount, Scratch) and not is_copy and not plan.starts_empty(mount)
            if is_filled and mount.path in self.replaced:
                yield pack("emptied", as_bytes(mount.path))

    def record_of(self, member: Member) -> bytes:
        """What tells the guest of it, or nothing if it is left out. Raise `Defect` if it is not allowed."""
        path, kind = self._places.path_of(member.name), member.kind
        if path in self._excluded or path == "/":
            return b""
        self._used += -(-member.size // _PAGE) * _PAGE
        if self._used > self._room:
            raise Defect(
                f"needs more than the {self._room:,} bytes that this sandbox has for files. {_MORE_ROOM}"
            )
        is_fixed, directory = path in self._fixed, path.rpartition("/")[0]
        if is_fixed and kind == "directory" and not self._is_writable(path):
            return b""  # it is there already, and is not the sandbox's to change
        if is_fixed or directory != self._writable or path in NOT_FILES:
            self._check_place(path, kind)
            self._writable = None if is_fixed else directory
        self.has_packages |= member.name.startswith("packages/")
        uid, gid = self._owner(member, path)
        target = as_bytes(self._target(member)) if member.target else b""
        capabilities = bytes.fromhex(member.capabilities) if self._plan.built else b""
        return pack(
            kind, as_bytes(path), member.mode, uid, gid, member.modified, member.size, target, capabilities
        )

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

    def _owner(self, member: Member, path: str) -> tuple[int, int]:
        is_package = is_within(path, self._package_directory)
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
        return NO_ID, NO_ID


class FromFile(Restoration):
    """Making one reads all of the file, so that a bad one is refused before anything starts.

    It is a snapshot of any sandbox, so what this one's mounts exclude is left out.
    """

    def __init__(self, path: str, plan: Plan, cleanup: contextlib.ExitStack) -> None:
        super().__init__(f"the snapshot {path}", plan)
        with self._explained():
            self._file = cleanup.enter_context(open(trees.open_regular(path, os.O_RDONLY), "rb"))  # noqa: SIM115
            reader = self._reader()
            self._begin(reader.manifest)
            if any(mount.exclude for mount in plan.policy.mounts if mount.mode == "copy"):
                members = reader.members()
                self._excluded.find(
                    (self._places.path_of(m.name), m.kind, self._leads_to(m)) for m in members
                )
                reader = self._reader()
            for member in reader.members():
                self.record_of(member)

    def _reader(self) -> Reader:
        self._file.seek(0)
        return Reader(self._file)

    def _feed(self, plan: Plan) -> Feed:
        return Feed(self._frames(plan), blocks=True)

    def _frames(self, plan: Plan) -> Iterator[bytes]:
        """Every check is made again, since the file may have been rewritten meanwhile."""
        reader, self._used = self._reader(), 0
        if reader.manifest != self._manifest:
            raise Defect("changed while it was being read")
        yield from self._emptying(plan)
        for member in reader.members():
            if record := self.record_of(member):
                yield record
                yield from (frames.pack(frames.DATA, payload=data) for data in reader.content())
