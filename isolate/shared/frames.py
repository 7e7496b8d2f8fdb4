"""Frames: a ten-byte header (kind, lane, channel, size) and a payload."""

from __future__ import annotations

import struct

from . import Violation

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


def pack(kind: int, channel: int = 0, lane: int = 0, payload: bytes | bytearray | memoryview = b"") -> bytes:
    return _HEADER.pack(kind, lane, channel, len(payload)) + payload


def move_data(source: bytearray, size: int, out: bytearray, channel: int, lane: int) -> None:
    """Turn the first `size` bytes of `source` into a DATA frame in `out`, with one copy."""
    out += _HEADER.pack(DATA, lane, channel, size)
    out += memoryview(source)[:size]
    del source[:size]


class Decoder:
    """Cuts a byte stream into frames, refusing an oversized one before it is buffered."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, int, int, bytes]]:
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
