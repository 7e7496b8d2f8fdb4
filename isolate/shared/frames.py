"""Frames: a ten-byte header (kind, lane, channel, size) and a payload."""

from __future__ import annotations

import struct

from . import Violation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# On a channel.
OPEN = 1  # a record: the request
MESSAGE = 2  # a small record, which may overtake queued data
DATA = 3  # raw bytes on a lane
END = 4  # a lane has no more data
CREDIT = 5  # the reader of a lane has room for this many more bytes
CLOSE = 6  # the last frame of a channel, from the side that accepted it
# About the stream as a whole.
PAUSE = 7
PING = 8
RESUME = 9
RENEW = 10

MAX_DATA = 256 * 1024
MAX_REQUEST = 256 * 1024 * 1024

_HEADER = struct.Struct("!BBII")
_HEADER_SIZE = _HEADER.size
_BULK = 16384


def pack(kind: int, channel: int = 0, lane: int = 0, payload: bytes | bytearray | memoryview = b"") -> bytes:
    return _HEADER.pack(kind, lane, channel, len(payload)) + payload


def add_data(data: memoryview, out: bytearray, channel: int, lane: int) -> None:
    """Add a DATA frame to `out`, with one copy."""
    out += _HEADER.pack(DATA, lane, channel, len(data))
    out += data


class Decoder:
    """Cuts a byte stream into frames, refusing an oversized one before it is buffered."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[tuple[int, int, int, bytes]]:
        """Return each frame that `data` completes, as (kind, channel, lane, payload)."""
        buffer = self._buffer
        buffer += data
        complete = []
        while len(buffer) >= _HEADER_SIZE:
            kind, lane, channel, size = _HEADER.unpack_from(buffer)
            if not OPEN <= kind <= RENEW:
                raise Violation(f"unknown frame kind {kind}")
            if size > self._max_payload:
                raise Violation(f"a frame of {size} bytes exceeds the cap of {self._max_payload}")
            end = _HEADER_SIZE + size
            if len(buffer) < end:
                break
            complete.append((kind, channel, lane, bytes(memoryview(buffer)[_HEADER_SIZE:end])))
            del buffer[:end]
        return complete


class StreamDecoder(Decoder):
    """For lanes, where it means nothing how data is cut. Bulk is passed on as it comes, and is not copied."""

    def __init__(self, max_payload: int) -> None:
        super().__init__(max_payload)
        self._missing = self._channel = self._lane = 0  # of the DATA frame that is under way

    def feed(self, data: bytes | memoryview) -> list[tuple[int, int, int, Any]]:
        if len(data) < _BULK and not self._missing:
            return super().feed(data)
        complete: list[tuple[int, int, int, Any]] = []
        rest = memoryview(data)
        while rest:
            if self._missing:
                taken = min(self._missing, len(rest))
                complete.append((DATA, self._channel, self._lane, rest[:taken]))
                self._missing -= taken
            elif not self._buffer and self._begin_bulk(rest):
                taken = _HEADER_SIZE
            else:
                taken = self._left_of_frame() or _BULK
                complete += super().feed(rest[:taken])
            rest = rest[taken:]
        return complete

    def _begin_bulk(self, data: memoryview) -> bool:
        if len(data) >= _HEADER_SIZE:
            kind, self._lane, self._channel, size = _HEADER.unpack_from(data)
            if kind == DATA and _BULK <= size <= self._max_payload:
                self._missing = size
        return self._missing > 0

    def _left_of_frame(self) -> int:
        """Of the one that is being gathered, if its header has come."""
        have = len(self._buffer) - _HEADER_SIZE
        return int(_HEADER.unpack_from(self._buffer)[3]) - have if have >= 0 else 0
