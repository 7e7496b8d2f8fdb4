"""A reply that comes in parts.

Each part is a line: a JSON object, or nothing as a heartbeat, or a number, and then so many raw bytes.
The last part has `result` or `error`. A request of this type is one line of arguments, and then raw content.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...shared import Violation
from . import values

JSON = b"application/json"
STREAM = b"application/vnd.isolate.stream"
_LONGEST_LINE = 1 << 30

Body = bytes | Iterator[bytes]
Part = dict[str, Any] | bytes


def content(data: bytes) -> bytes:
    return b"%d\n%b" % (len(data), data)


class Decoder:
    def __init__(self, longest_line: int = _LONGEST_LINE) -> None:
        self._longest_line = longest_line
        self._buffer = bytearray()
        self._searched = 0
        self._raw = 0

    def feed(self, data: bytes) -> list[Part]:
        """The parts that `data` completes. Raw content is handed on as it comes."""
        if len(data) <= self._raw and not self._buffer:
            self._raw -= len(data)
            return [data] if data else []
        buffer, parts = self._buffer, list[Part]()
        buffer += data
        while buffer:
            if self._raw:
                parts.append(piece := bytes(buffer[: self._raw]))
                del buffer[: len(piece)]
                self._raw -= len(piece)
                continue
            end = buffer.find(b"\n", self._searched)
            if (len(buffer) if end < 0 else end) > self._longest_line:
                raise Violation("a line is too long")
            if end < 0:
                self._searched = len(buffer)
                break
            line, self._searched = bytes(buffer[:end]), 0
            del buffer[: end + 1]
            if line.isdigit() and len(line) < 12:
                self._raw = int(line)
            elif line:
                parts.append(values.decode_reply(line))
        return parts
