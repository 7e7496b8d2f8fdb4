"""The files in a tar archive: one that ADD unpacks, or a cache mount's."""

from __future__ import annotations

import bz2
import functools
import itertools
import lzma
from collections.abc import Iterator
from typing import IO, cast

from ..images.budget import Budget
from ..images.image import Defect
from ..images.layers import attributes_of, split_name
from ..images.packing import TYPES, Item
from ..images.streams import TarStream

_KINDS = {flag: kind for kind, flag in TYPES.items() if kind != "deleted"}
_COMPRESSED = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ\0")
_MOST_TIME = 1 << 33


def may_be_archive(start: bytes) -> bool:
    return start.startswith(_COMPRESSED) or start[257:262] == b"ustar"


def unpacked(file: IO[bytes]) -> Iterator[Item] | None:
    """`None` unless it begins as an archive, whatever its name."""
    found = items(file)
    try:
        return itertools.chain([next(found)], found)
    except (Defect, StopIteration):
        return None


def items(file: IO[bytes]) -> Iterator[Item]:
    """Each one's content can be read until the next is asked for. The top's path is empty."""
    file.seek(0)
    magic = file.read(6)
    file.seek(0)
    if magic.startswith((b"BZh", b"\xfd7zXZ")):
        kind_of_file = bz2.BZ2File if magic.startswith(b"BZh") else lzma.LZMAFile
        file = cast(IO[bytes], _Decompressed(kind_of_file(file)))
    for member, content in TarStream(file, Budget(), "the archive").members():
        kind = "file" if member.isreg() else _KINDS.get(member.type)
        if kind:  # an image holds no devices
            target = _path(member.linkname) if kind == "hardlink" else member.linkname * (kind == "link")
            modified = int(member.mtime) if 0 <= member.mtime < _MOST_TIME else 0
            size, read = (member.size, functools.partial(iter, content)) if kind == "file" else (0, tuple)
            yield Item(_path(member.name), kind, attributes_of(member), modified, size, target, read)


def _path(name: str) -> str:
    try:
        return "".join(f"/{part}" for part in split_name(name))
    except Defect:
        raise Defect(f"the archive has the unsafe path {name[:200]!r}", "Do not use it.") from None


class _Decompressed:
    """For the formats that ADD takes, and a layer never has."""

    def __init__(self, file: bz2.BZ2File | lzma.LZMAFile) -> None:
        self._file, self.seek = file, file.seek

    def read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise Defect(f"the archive is truncated or corrupt ({error})", "Make it again.") from None
