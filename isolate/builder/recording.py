"""Files between a step's sandbox and the host: a mount's first files going in, and changes coming out."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping

from ..images.image import Defect
from ..images.originals import Attributes
from ..images.packing import Item, LayerWriter
from ..plan import Plan
from ..plan.layout import Scratch, is_within
from ..session.calls.exchange import Feed
from ..session.drivers.steps import Op
from ..session.files import saving, transfer
from ..session.running import RunningSandbox
from ..shared import frames, saved
from ..shared.messages import RestoreTask
from ..snapshots import archive
from ..snapshots.places import Places
from .mounts import TOP, StepMount
from .options import SHORTEST_SECRET

_SECOND = 10**9


def fill(running: RunningSandbox, mounts: list[StepMount]) -> Op[None]:
    if mounts:
        points = [mount.path for mount in running.plan.layout.mounts]
        task: RestoreTask = {"action": "restore", "path": "/", "mount_points": points}
        yield from transfer.request(running, task, user="0", feed=Feed(_frames(mounts, points), blocks=True))


def _frames(mounts: list[StepMount], points: list[str]) -> Iterator[bytes]:
    for mount in mounts:
        inner = [point for point in points if point != mount.target and is_within(point, mount.target)]
        for item in mount.items:
            if any(is_within(mount.target + item.path, point) for point in inner):
                continue
            uid, gid, mode, capabilities = item.attributes
            path = os.fsencode(mount.target + item.path)
            target = os.fsencode(mount.target * (item.kind == "hardlink") + item.target)
            modified = item.modified * _SECOND
            yield saved.pack(
                item.kind, path, mode, uid, gid, modified, item.size, target, bytes.fromhex(capabilities)
            )
            for chunk in item.content():
                for at in range(0, len(chunk), frames.MAX_DATA):
                    yield frames.pack(frames.DATA, payload=chunk[at : at + frames.MAX_DATA])


def record(running: RunningSandbox, top: str, changes: Changes) -> Op[None]:
    """The guest's word is checked as a snapshot's is."""
    try:
        recorder = saving.Recorder(running.plan, changes)
        yield from saving.save_area(running, Scratch(top, layered=top == "/"), recorder)
    except archive.Defect as defect:
        raise Defect(f"the step's layer {defect}", "") from None


class Changes:
    """Writes what the guest reports beneath `top` as an archive, and refuses a secret in it."""

    def __init__(self, plan: Plan, writer: LayerWriter, secrets: Mapping[str, bytes], top: str) -> None:
        self._places, self._writer, self._top = Places(plan), writer, top
        stripped = {name: value.strip() for name, value in secrets.items()}
        self._secrets = {name: value for name, value in stripped.items() if len(value) >= SHORTEST_SECRET}
        self._overlap = max(map(len, self._secrets.values()), default=0)
        self._path, self._seen, self._is_kept = "", b"", False

    def add(self, member: archive.Member) -> None:
        self._path = path = self._places.path_of(member.name)
        target = self._places.path_of(member.target) if member.kind == "hardlink" else member.target
        self._seen = b""
        self._search(os.fsencode(f"{path}\0{target}\0"))
        attributes = Attributes(member.uid, member.gid, member.mode, member.capabilities)
        item = Item(path, member.kind, attributes, member.modified // _SECOND, member.size, target)
        if member.kind == "deleted":
            item = Item(path, "deleted")
        kept = self.kept(item)
        self._is_kept = bool(kept)
        for each in kept:
            self._writer.begin(each)

    def write(self, data: bytes) -> None:
        if self._is_kept:
            self._search(data)
            self._writer.write(data)

    def kept(self, item: Item) -> list[Item]:
        """What to write for it, which ends with the item itself."""
        if item.kind == "deleted":
            return []
        target = TOP + item.target[len(self._top) :] if item.kind == "hardlink" else item.target
        return [item._replace(path=TOP + item.path[len(self._top) :], target=target)]

    def _search(self, data: bytes) -> None:
        if not self._secrets:
            return
        self._seen = self._seen[-self._overlap :] + data
        for name, value in self._secrets.items():
            if value in self._seen:
                path = self._path.replace(os.fsdecode(value), "...")
                raise Defect(
                    f"the step left the secret {name!r} in {path[:200]!r}", "Remove it in the same RUN."
                )


class RootChanges(Changes):
    """Leaves out what every sandbox adds to an image, such as /etc/hosts and the way to its mounts."""

    def __init__(
        self, plan: Plan, writer: LayerWriter, secrets: Mapping[str, bytes], owners: Mapping[str, Attributes]
    ) -> None:
        super().__init__(plan, writer, secrets, "/")
        self._root, self._owners = str(plan.image_root), owners
        self._ours = {entry.path: entry for entry in plan.layout.entries}
        self._waiting: list[Item] = []

    def kept(self, item: Item) -> list[Item]:
        self._waiting = [parent for parent in self._waiting if is_within(item.path, parent.path)]
        entry = self._ours.get(item.path)
        if item.path == "/" or (entry and entry.kind != "directory"):
            return []
        if entry and item.kind == "directory" and item.attributes == self._at_start(item.path, entry.mode):
            self._waiting.append(item)  # it belongs in the layer only if something in it does
            return []
        waiting, self._waiting = self._waiting, []
        return [*waiting, item]

    def _at_start(self, path: str, our_mode: int) -> Attributes:
        try:
            return self._owners.get(path) or Attributes(
                0, 0, stat.S_IMODE(os.lstat(self._root + path).st_mode)
            )
        except OSError:
            return Attributes(0, 0, our_mode)
