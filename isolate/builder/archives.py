"""The files in a tar archive: one that ADD unpacks, or a cache mount's."""

from __future__ import annotations

import bz2
import functools
import io
import itertools
import lzma
from collections.abc import Iterator
from typing import IO, Any, cast

from ..errors import PolicyError
from ..images.budget import Budget
from ..images.image import Defect
from ..images.layers import attributes_of, split_name
from ..images.packing import TYPES, Item
from ..images.streams import CHUNK, TarStream
from .deadline import NO_DEADLINE, Deadline

_KINDS = {flag: kind for kind, flag in TYPES.items() if kind != "deleted"}
_COMPRESSED = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ\0")
_MOST_TIME = 1 << 33
# `xz -9` needs 65 MiB.
_MOST_XZ_MEMORY = 256 << 20


def may_be_archive(start: bytes) -> bool:
    return start.startswith(_COMPRESSED) or start[257:262] == b"ustar"


def unpacked(file: IO[bytes], deadline: Deadline = NO_DEADLINE) -> Iterator[Item] | None:
    """`None` unless it begins as an archive, whatever its name."""
    found = items(file, deadline)
    try:
        return itertools.chain([next(found)], found)
    except (Defect, StopIteration):
        deadline.check()
        return None


def items(file: IO[bytes], deadline: Deadline = NO_DEADLINE) -> Iterator[Item]:
    """Each one's content can be read until the next is asked for. The top's path is empty."""
    file.seek(0)
    magic = file.read(6)
    file.seek(0)
    if magic.startswith((b"BZh", b"\xfd7zXZ")):
        reader = bz2.BZ2File(file) if magic.startswith(b"BZh") else io.BufferedReader(_XzReader(file))
        file = cast(IO[bytes], _Decompressed(reader))
    for member, content in TarStream(file, Budget(deadline.check), "the archive").members():
        kind = "file" if member.isreg() else _KINDS.get(member.type)
        if kind:  # an image holds no devices
            target = _path(member.linkname) if kind == "hardlink" else member.linkname * (kind == "link")
            modified = int(member.mtime) if 0 <= member.mtime < _MOST_TIME else 0
            size, read = (member.size, functools.partial(iter, content)) if kind == "file" else (0, tuple)
            yield Item(_path(member.name), kind, attributes_of(member), modified, size, target, read)


def _path(name: str) -> str:
    try:
        return "".join(f"/{part}" for part in split_name(name))
    except Defect:  # which, in the first entry, would say that this is no archive
        raise PolicyError(f"the archive has the unsafe path {name[:200]!r}. Do not use it.") from None


class _XzReader(io.RawIOBase):
    """`LZMAFile` would take as much memory as the archive asks for, which can be 4 GiB."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = 0, /) -> int:
        """Only back to the start."""
        self._position = self._file.seek(0)
        self._stream = lzma.LZMADecompressor(memlimit=_MOST_XZ_MEMORY)
        return 0

    def readinto(self, buffer: Any, /) -> int:
        data = b""
        while not data:
            if self._stream.eof:  # padding may follow, and another stream
                packed = self._stream.unused_data.lstrip(b"\0")
                while not packed and (more := self._file.read(CHUNK)):
                    packed = more.lstrip(b"\0")
                if not packed:
                    return 0
                self._stream = lzma.LZMADecompressor(memlimit=_MOST_XZ_MEMORY)
            elif (
                not (packed := self._file.read(CHUNK * self._stream.needs_input)) and self._stream.needs_input
            ):
                raise EOFError("it ends early")
            data = self._stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Decompressed:
    """For the formats that ADD takes, and a layer never has."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self.seek = file, file.seek

    def read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except (OSError, EOFError, lzma.LZMAError) as error:
            if "Memory usage limit" in str(error):  # a `Defect` would have it copied as a plain file
                raise PolicyError("the archive needs over 256 MiB of memory. Unpack it with RUN.") from None
            raise Defect(f"the archive is truncated or corrupt ({error})", "Make it again.") from None
