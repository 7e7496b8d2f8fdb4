"""Taking a snapshot: the guest sends the files of each writable place, and the host writes the archive."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Protocol

from ...errors import UnsupportedError
from ...plan import Plan, proxy_settings
from ...plan.layout import Scratch, is_within
from ...plan.skeleton import SANDBOX_ID
from ...shared import Violation, frames, saved, trees
from ...shared.messages import GivenEntry, SaveTask
from ...snapshots.archive import MOST_MEMBERS, Defect, Manifest, Member, Writer, as_bytes, as_text, is_name
from ...snapshots.places import NOT_FILES, Places
from ..drivers.steps import Op, offload
from ..running import RunningSandbox
from . import transfer

if TYPE_CHECKING:
    from ...shared.saved import Record

_LARGEST_LISTING = 16 * 1024 * 1024
_ROOM_FOR_NAMES = 256 * 1024 * 1024
_OUTSIDE = "a snapshot names a file outside the place that was asked for"
_NAMES = re.compile(rb"[^/]+")


def save(running: RunningSandbox, file: IO[bytes]) -> Op[None]:
    """Raise `Defect` or `OSError` if it cannot be done."""
    writer = Writer(file, manifest_of(running.plan))
    yield from record(running, writer)
    yield from offload(writer.finish)


def record(running: RunningSandbox, writer: MemberWriter) -> Op[None]:
    recorder = Recorder(running.plan, writer)
    for area in _areas(running.plan):
        yield from save_area(running, area, recorder)
    transfer.warn_left_out(recorder.left_out, "the sandbox", "sockets, which are dead without their process")


def save_area(running: RunningSandbox, area: Scratch, recorder: Recorder) -> Op[None]:
    def write(data: bytes) -> Op[None]:
        yield from offload(lambda: recorder.feed(data))

    user = "0" if running.plan.policy.allow_root else None
    recorder.begin(area)
    yield from transfer.request(running, _task(running.plan, area), user=user, reader=write)
    with transfer.checking_reply(running):
        if not recorder.complete:
            raise Violation("a snapshot was cut short")


def _areas(plan: Plan) -> Iterator[Scratch]:
    if plan.has_writable_root:
        yield Scratch("/", layered=True)
    yield from (
        m for m in plan.layout.mounts if isinstance(m, Scratch) and m.path != proxy_settings.DIRECTORY
    )


def manifest_of(plan: Plan) -> Manifest:
    if plan.has_writable_root and plan.image_root is None:
        raise UnsupportedError(
            "snapshot: with allow_root, the root is saved as changes to the image, which a remote engine "
            "does not show. Use an engine on this machine, or fetch the results with files.download()."
        )
    places, areas = Places(plan), list(_areas(plan))
    copies = [mount.target for mount in plan.policy.mounts if mount.mode == "copy"]
    if plan.image and not plan.image_root and Scratch(plan.policy.workdir) in areas:
        copies.append(plan.policy.workdir)  # a remote engine copies the image's files there
    names = tuple(map(places.name_of, dict.fromkeys(copies)))
    if any(area.layered for area in areas):
        return Manifest(places.roles, names, plan.image, plan.image_id, plan.policy.as_built)
    return Manifest(places.roles, names)


def _covered(plan: Plan, area: Scratch) -> set[str]:
    """What lies in an area without being part of it."""
    paths = [*(mount.path for mount in plan.layout.mounts), *NOT_FILES]
    return {path for path in paths if path != area.path and is_within(path, area.path)}


def _task(plan: Plan, area: Scratch) -> SaveTask:
    ids = {"root": 0, "sandbox": plan.user[0]} if plan.policy.allow_root else {}
    is_copy = any(mount.target == area.path for mount in plan.policy.mounts)
    given: list[GivenEntry] = [
        {**entry.to_plain(), "id": ids.get(entry.owner)}
        for entry in plan.layout.entries
        if is_within(entry.path, area.path)
        and not is_copy
        # As built, a directory of ours has the image's owner, so only its age tells whether it has changed.
        and not (plan.built and area.layered and entry.kind == "directory")
    ]
    skipped = sorted(_covered(plan, area))
    return {"action": "save", "path": area.path, "skipped": skipped, "given": given, "layered": area.layered}


class MemberWriter(Protocol):
    """After each member, `write` is given its content."""

    def add(self, member: Member) -> None: ...

    def write(self, data: bytes) -> None: ...


class Recorder:
    """Turns the frames of one area after another into members. It believes nothing that they say."""

    def __init__(self, plan: Plan, writer: MemberWriter) -> None:
        self.writer = writer
        self.left_out: list[str] = []
        self._plan = plan
        self._places = Places(plan)
        self._records_left = MOST_MEMBERS
        self._bytes_left = plan.policy.limits.disk
        self._names_left = _ROOM_FOR_NAMES

    def begin(self, area: Scratch) -> None:
        self.complete = False
        self._area = area
        self._covered = _covered(self._plan, area)
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._awaited = 0
        self._listing: tuple[str, bytearray] | None = None

    def feed(self, data: bytes) -> None:
        for kind, _, _, payload in self._decoder.feed(data):
            if self.complete or (kind == frames.DATA) != (self._awaited > 0) or kind == frames.END:
                raise Violation("a snapshot's frames are out of order")
            if kind == frames.DATA:
                self._take_content(payload)
            elif kind == frames.CLOSE:
                self.complete = True
            else:
                self._take_record(saved.unpack(payload))
            if self._listing and not self._awaited:
                self._note_deletions(*self._listing)
                self._listing = None

    def _take_content(self, data: bytes) -> None:
        self._awaited -= len(data)
        if self._awaited < 0:
            raise Violation("a file is longer than was announced")
        if self._listing:
            self._listing[1].extend(data)
        else:
            self.writer.write(data)

    def _take_record(self, record: Record) -> None:
        kind, raw_path, mode, uid, gid, modified, size, target, capabilities, data = record
        if kind == "other":
            self._count()
            self.left_out += [self._path(raw_path)] * (len(self.left_out) < 100)
        elif kind == "listing":
            self._count()
            if not 0 <= size <= _LARGEST_LISTING:
                raise OSError(errno.EFBIG, "Too many files in one directory", self._path(raw_path))
            self._listing, self._awaited = (self._path(raw_path), bytearray()), size
        else:
            if not self._plan.policy.allow_root:
                uid = gid = SANDBOX_ID  # with one user, its numbers differ between backends
            name = self._name(raw_path)
            leads_to = self._name(target) if kind == "hardlink" else as_text(target)
            in_hex = capabilities.hex() if capabilities and self._plan.built else ""
            try:
                member = Member(name, kind, mode, uid, gid, modified, size, leads_to, in_hex)
            except Defect:
                raise Violation("a file's name or description is malformed") from None
            self._add(member)
            self._awaited = size
        if data:
            self._take_content(data)

    def _name(self, raw_path: bytes) -> str:
        """Whether it stays beneath its role is still to be checked, as `Member` does."""
        path = as_text(raw_path)
        if not is_within(path, self._area.path):
            raise Violation(_OUTSIDE)
        return self._places.name_of(path)

    def _path(self, raw_path: bytes) -> str:
        if not is_name(self._name(raw_path)) and raw_path != b"/":
            raise Violation(_OUTSIDE)
        return as_text(raw_path)

    def _count(self) -> None:
        self._records_left -= 1
        if self._records_left < 0:
            raise Defect(f"would have more than {MOST_MEMBERS:,} entries. Remove some files first")

    def _add(self, member: Member) -> None:
        self._count()
        self._names_left -= len(as_bytes(member.name + member.target))
        if self._names_left < 0:
            raise Defect(
                f"would have more than {_ROOM_FOR_NAMES >> 20} MiB of names. Remove some files first"
            )
        self._bytes_left -= member.size
        if self._bytes_left < 0:
            path = self._places.path_of(member.name)[:200]
            raise Defect(f"would pass limits.disk at {path!a}. A sparse file counts at its full length")
        self.writer.add(member)

    def _note_deletions(self, directory: str, listing: bytearray) -> None:
        missing = self._first_names(directory)
        for match in _NAMES.finditer(listing):
            missing.discard(as_text(match[0]))
        for path in sorted(posixpath.join(directory, name) for name in missing):
            if path not in self._covered:
                self._add(Member(self._places.name_of(path), "deleted"))

    def _first_names(self, directory: str) -> set[str]:
        """What was in a directory when the sandbox began."""
        entries = map(posixpath.split, (entry.path for entry in self._plan.layout.entries))
        names = {name for parent, name in entries if parent == directory}
        if not self._area.layered or not self._plan.image_root:
            return names
        try:
            fd = trees.reach(self._plan.image_root + directory)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return names
            raise
        try:
            return names | set(os.listdir(f"/proc/self/fd/{fd}"))
        finally:
            os.close(fd)
