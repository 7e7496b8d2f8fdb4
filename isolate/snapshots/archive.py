"""The snapshot format: a tar archive with a manifest first and a SHA-256 last.

It is read here, and not by `tarfile`, which accepts much more than we write, in unbounded memory.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import attrs

from ..errors import SnapshotError, printable
from ..plan.skeleton import SANDBOX_ID
from ..shared.frames import MAX_DATA
from ..shared.trees import MAX_DEPTH

# Only a sandbox with `as_built` needs the second version, so any other writes the first.
FORMAT, VERSION = "isolate-snapshot", 2
ROLES = ("workdir", "home", "tmp", "packages")
ROOT = "root"
MOST_MEMBERS = 1_000_000

_MANIFEST, _CHECKSUM, _DELETED = "manifest.json", "sha256", "deleted/"
_BLOCK = 512
_TAIL = 3 * _BLOCK  # the checksum's text, and the two empty blocks that end a tar archive
_LARGEST_HEADER = 200 * 1024
_LONGEST_NAME, _LONGEST_PART, _LONGEST_LINK = 64 * 1024, 255, 4095
_PART = rf"(?:/(?!\.\.?(?:/|\Z))[^/\0]{{1,{_LONGEST_PART}}})"
_NAME = re.compile(rf"(?:{'|'.join(ROLES)}|{ROOT}(?=/)){_PART}{{0,{2 * MAX_DEPTH}}}".encode())
_TYPES = {
    "file": tarfile.REGTYPE,
    "directory": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hardlink": tarfile.LNKTYPE,
    "fifo": tarfile.FIFOTYPE,
}
_KINDS = {flag: kind for kind, flag in _TYPES.items()}
_KEYWORDS = ("path", "linkpath", "size", "mtime", "uid", "gid", "hdrcharset", "capabilities")
_RECORD = re.compile(rb"([1-9][0-9]{0,6}) ([a-z]+)=")
_NUMBER = re.compile(r"[0-9]{1,19}")
_TIME = re.compile(r"(-?[0-9]{1,10})\.([0-9]{9})")
_CAPABILITIES = re.compile(r"(0[01]000002[0-9a-f]{32})?")
_SECOND = 10**9


class Defect(Exception):
    """Why this cannot be, or go into, a snapshot. It reads on from "the snapshot ..."."""


@contextlib.contextmanager
def explained(subject: str) -> Iterator[None]:
    """Around the taking of one."""
    try:
        yield
    except Defect as defect:
        raise SnapshotError(printable(f"{subject} {defect}.")) from None
    except OSError as error:
        raise SnapshotError(
            printable(f"{subject} cannot be written: {error}. Nothing has changed.")
        ) from None


def as_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _damaged(detail: str) -> Defect:
    return Defect(f"is damaged: {detail}. Take it or copy it again")


def is_name(name: object) -> bool:
    """Whether this is a role or `ROOT`, and then a path that stays beneath it."""
    if not isinstance(name, str) or len(name) > _LONGEST_NAME:
        return False
    try:
        return _NAME.fullmatch(as_bytes(name)) is not None
    except UnicodeError:
        return False


@attrs.frozen
class Member:
    """One file, or with the kind "deleted" the lack of one. `modified` is in nanoseconds.

    `capabilities` is the attribute `security.capability`, in its second revision and in hex.
    """

    name: str
    kind: str
    mode: int = 0
    uid: int = SANDBOX_ID
    gid: int = SANDBOX_ID
    modified: int = 0
    size: int = 0
    target: str = ""
    capabilities: str = ""

    def __attrs_post_init__(self) -> None:
        if self.kind == "link":
            sound_target = "\0" not in self.target and 0 < len(as_bytes(self.target)) <= _LONGEST_LINK
        else:
            sound_target = is_name(self.target) if self.kind == "hardlink" else not self.target
        if not (
            is_name(self.name)
            and sound_target
            and (self.kind in _TYPES or self.kind == "deleted")
            and (
                not self.capabilities or (self.kind == "file" and _CAPABILITIES.fullmatch(self.capabilities))
            )
            and 0 <= self.mode <= 0o7777
            and 0 <= self.uid < 2**32 - 1
            and 0 <= self.gid < 2**32 - 1
            and -(2**63) <= self.modified < 2**63
            and 0 <= self.size < (2**63 if self.kind == "file" else 1)
        ):
            raise _damaged(f"the entry {self.name[:200]!a} is malformed")


@attrs.frozen
class Manifest:
    """What a restorer has to know first.

    Attributes:
        places: Where each role was, for links that lead there.
        copies: The places that began as copies, such as "copy" mounts. They are saved whole.
        image: The reference of the image that the members are changes to, if they are.
        image_id: Its digest, if it has one.
        as_built: Whether they are changes to that image as it was built.
    """

    places: Mapping[str, str]
    copies: tuple[str, ...] = ()
    image: str | None = None
    image_id: str | None = None
    as_built: bool = False

    def to_json(self) -> bytes:
        fields = attrs.asdict(self)
        if not self.as_built:
            del fields["as_built"]
        version = VERSION if self.as_built else 1
        return json.dumps({"format": FORMAT, "version": version, **fields}, indent=1).encode()

    @classmethod
    def parse(cls, text: bytes) -> Manifest:
        try:
            found: Any = json.loads(text)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict) or found.pop("format", None) != FORMAT:
            raise _damaged("its manifest cannot be read")
        version = found.pop("version", None)
        if type(version) is int and version > VERSION:
            raise Defect(f"is in format {version}, and this release reads up to {VERSION}. Upgrade isolate")
        as_built = version == VERSION and found.pop("as_built", None) is True
        places, copies = found.get("places"), found.get("copies")
        if not (
            (type(version), version) == (int, VERSION if as_built else 1)
            and found.keys() == attrs.fields_dict(cls).keys() - {"as_built"}
            and isinstance(places, dict)
            and places.keys() == set(ROLES)
            and all(
                isinstance(path, str)
                and path[:1] == "/"
                and (is_name(ROOT + path) or (as_built and path == "/"))
                for path in places.values()
            )
            and isinstance(copies, list)
            and all(map(is_name, copies))
            and all(isinstance(found[key], str | None) for key in ("image", "image_id"))
        ):
            raise _damaged("its manifest is malformed")
        return cls(places, tuple(copies), found["image"], found["image_id"], as_built)


class Writer:
    """After each `add`, `write` has to be given as many bytes as the member's size."""

    def __init__(self, file: IO[bytes], manifest: Manifest) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self._position = 0
        text = manifest.to_json()
        self._begin(_own_header(_MANIFEST, len(text)))
        self.write(text)

    def add(self, member: Member) -> None:
        header = tarfile.TarInfo(_DELETED + member.name if member.kind == "deleted" else member.name)
        header.type, header.linkname = _TYPES.get(member.kind, tarfile.REGTYPE), member.target
        header.mode, header.uid, header.gid, header.size = member.mode, member.uid, member.gid, member.size
        seconds, fraction = divmod(abs(member.modified), _SECOND)
        header.pax_headers = {"mtime": f"{'-' * (member.modified < 0)}{seconds}.{fraction:09}"}
        if member.capabilities:
            header.pax_headers = {**header.pax_headers, "capabilities": member.capabilities}
        self._begin(header)

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)
        self._position += len(data)

    def finish(self) -> None:
        self._begin(_own_header(_CHECKSUM, 2 * self._hash.digest_size + 1))
        self._file.write(_tail(self._hash.hexdigest()))
        self._file.flush()

    def _begin(self, header: tarfile.TarInfo) -> None:
        padding = bytes(-self._position % _BLOCK)
        self.write(padding + header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))


def _own_header(name: str, size: int) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.size = size
    return header


def _tail(digest: str) -> bytes:
    return f"{digest}\n".encode().ljust(_TAIL, b"\0")


class Reader:
    """Nothing that it gives is known to be unaltered until `members` has come to its end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self._position = 0
        self._unread = 0
        try:
            header = self._header()
        except Defect:
            header = None
        if not header or header.name != _MANIFEST or not header.isreg() or header.size > _LARGEST_HEADER:
            raise Defect("does not begin as one does. Give a file that `snapshot()` wrote, uncompressed")
        self.manifest = Manifest.parse(self._read(header.size))

    def members(self) -> Iterator[Member]:
        for _ in range(MOST_MEMBERS + 1):
            for _ in self.content():
                pass
            header = self._header()
            if header.name == _CHECKSUM:
                if self._file.read(_TAIL + 1) != _tail(self._hash.hexdigest()):
                    raise _damaged("its checksum does not match")
                return
            member = self._member(header)
            self._unread = member.size
            yield member
        raise Defect(f"has more than {MOST_MEMBERS:,} entries")

    def content(self) -> Iterator[bytes]:
        """What is left of the latest member's."""
        while self._unread:
            data = self._read(min(self._unread, MAX_DATA))
            self._unread -= len(data)
            yield data

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise _damaged("it is cut short")
        self._hash.update(data)
        self._position += size
        return data

    def _header(self) -> tarfile.TarInfo:
        self._read(-self._position % _BLOCK)
        try:
            header = tarfile.TarInfo.frombuf(self._read(_BLOCK), "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            header = None
        if not header or header.size < 0:
            raise _damaged(f"there is no header at byte {self._position - _BLOCK}")
        return header

    def _member(self, header: tarfile.TarInfo) -> Member:
        if header.type != tarfile.XHDTYPE or header.size > _LARGEST_HEADER:
            raise _damaged(f"{header.name!a} lacks its extended header")
        extended = _records(self._read(header.size))
        header = self._header()
        numbers = [extended.get(key, str(getattr(header, key))) for key in ("uid", "gid", "size")]
        time = _TIME.fullmatch(extended.get("mtime", ""))
        if not time or not all(map(_NUMBER.fullmatch, numbers)):
            raise _damaged(f"{header.name!a} has a malformed number")
        uid, gid, size = map(int, numbers)
        name, kind = extended.get("path", header.name), _KINDS.get(header.type, "")
        if kind == "directory":
            name = name.removesuffix("/")
        elif kind == "file" and name.startswith(_DELETED):
            name, kind = name.removeprefix(_DELETED), "deleted"
        target = extended.get("linkpath", header.linkname)
        modified, capabilities = int(time[1] + time[2]), extended.get("capabilities", "")
        if capabilities and not self.manifest.as_built:
            raise _damaged("an extended header is malformed")
        return Member(name, kind, header.mode, uid, gid, modified, size, target, capabilities)


def _records(data: bytes) -> dict[str, str]:
    found, at = {}, 0
    while at < len(data):
        match = _RECORD.match(data, at)
        end = at + int(match[1]) if match else 0
        key = match[2].decode() if match else ""
        if (
            not match
            or key not in _KEYWORDS
            or key in found
            or end <= match.end()
            or data[end - 1 : end] != b"\n"
        ):
            raise _damaged("an extended header is malformed")
        found[key], at = as_text(data[match.end() : end - 1]), end
    return found
