"""A large body, kept on the service's disk until it is whole, and counted against its owner's ceiling."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from ..core.refusal import Refusal
from ..core.service import Service

GZIP_MAGIC = b"\x1f\x8b"
_PIECE = 256 * 1024
# So much is not counted, and then the reservation grows by this much.
STEP = 2**20


class Gunzip:
    """It never holds more than a piece, however well the input was compressed."""

    def __init__(self) -> None:
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)

    def feed(self, data: bytes) -> Iterator[bytes]:
        is_surplus = self._inflater.eof and data
        try:
            while not self._inflater.eof and (piece := self._inflater.decompress(data, _PIECE)):
                yield piece
                data = self._inflater.unconsumed_tail
        except zlib.error as error:
            raise Refusal(400, f"The body is not valid gzip: {error}.") from None
        if is_surplus or self._inflater.unused_data:
            raise Refusal(400, "The body goes on after the end of its gzip stream.")

    def finish(self) -> None:
        if not self._inflater.eof:
            raise Refusal(400, "The body's gzip stream is cut short.")


async def gunzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    gunzip = Gunzip()
    async for data in pieces:
        for piece in gunzip.feed(data):
            yield piece
    gunzip.finish()


async def at_most(most: int, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    size = 0
    async for piece in pieces:
        if (size := size + len(piece)) > most:
            raise Refusal(413, f"The upload is over {most} bytes, which is limits.disk. Send less.")
        yield piece


async def reserved(
    service: Service, owner: str, pieces: AsyncIterator[bytes], cleanup: contextlib.ExitStack
) -> AsyncGenerator[bytes, None]:
    """The room stays reserved until `cleanup`."""
    room = STEP
    async for piece in pieces:
        if (room := room - len(piece)) < 0:
            cleanup.enter_context(service.reserving(owner, more := 16 * STEP - room))
            room += more
        yield piece


async def uncompressed(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The SDKs compress unless told not to, and no header says which."""
    head = b""
    async for piece in pieces:
        if len(head := head + piece) >= len(GZIP_MAGIC):
            break

    async def whole() -> AsyncIterator[bytes]:
        yield head
        async for piece in pieces:
            yield piece

    async for piece in gunzipped(whole()) if head.startswith(GZIP_MAGIC) else whole():
        yield piece
