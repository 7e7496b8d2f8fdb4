"""Reading a tar stream, compressed or not, in one pass and in bounded memory."""

from __future__ import annotations

import gzip
import hashlib
import sys
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from .budget import Budget
from .image import Defect

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 20
_MAX_HEADER_BYTES = 1 << 20
_MAX_GLOBAL_HEADERS = 64


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    # By content, since `docker save` records no media types and registries often have them wrong.
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b\x08"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file))
    if magic == b"\x28\xb5\x2f\xfd" or (magic[1:] == b"\x2a\x4d\x18" and magic[0] >> 4 == 5):
        return cast(IO[bytes], zstd.ZstdFile(file))
    return file


class TarStream:
    """To `tarfile` this is a file that only goes forward, and counts and hashes all that passes."""

    def __init__(self, file: IO[bytes], budget: Budget, what: str) -> None:
        self._file = _decompressed(file)
        self._budget = budget
        self._what = what
        self._hash = hashlib.sha256()
        self._position = 0
        self._header_limit: int | None = _MAX_HEADER_BYTES
        self._last = b""

    @property
    def was_terminated(self) -> bool:
        """After `members`: whether they ended with the end-of-archive marker."""
        return self._last == bytes(tarfile.BLOCKSIZE)

    def members(self) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
        """Each member with its content, which can be read until the next is asked for."""
        archive = None
        padding = range(1)  # The engines accept a stream that is empty, or ends in a member's padding.
        while True:
            try:
                archive = archive or tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8")
                member = archive.next()
            except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
                if self._position in padding and not self._last:
                    break
                raise self._defect(error) from error
            if member is None:
                break
            if member.size < 0 or len(archive.pax_headers) > _MAX_GLOBAL_HEADERS:
                raise self._defect("invalid header")
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
            self._budget.count_entry()
            stored = sum(size for _, size in member.sparse) if member.sparse else member.size  # type: ignore
            padding = range(member.offset_data + stored, archive.offset)
            self._header_limit = None
            yield member, self._content(archive, member)
            # tarfile reads an extended header into memory whole, whatever size it claims.
            self._header_limit = archive.offset + _MAX_HEADER_BYTES
        self._header_limit = None
        # It also takes a bad header for the end of the archive.
        if any(self._last):
            raise self._defect("invalid header")

    def finish(self) -> str:
        """Read to the end, and return the digest of the uncompressed stream."""
        self._header_limit = None
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"

    def read(self, size: int) -> bytes:
        if size < 0 or (self._header_limit is not None and self._position + size > self._header_limit):
            raise self._defect("oversized header")
        try:
            self._last = self._file.read(size)
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise self._defect(error) from error
        self._budget.spend(len(self._last))
        self._hash.update(self._last)
        self._position += len(self._last)
        return self._last

    def seek(self, position: int) -> None:
        if position < self._position:
            raise self._defect("overlapping members")
        while position > self._position and self.read(min(CHUNK, position - self._position)):
            pass

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def _content(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
        if member.issparse():
            self._budget.spend(member.size)  # Its holes never pass through `read`.
        file = archive.extractfile(member)
        assert file
        try:
            while chunk := file.read(CHUNK):
                yield chunk
        except tarfile.TarError as error:
            raise self._defect(error) from error

    def _defect(self, reason: object) -> Defect:
        return Defect(f"{self._what} is truncated, corrupt or not a tar archive ({reason})")
