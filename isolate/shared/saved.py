"""The record that comes before each file that is saved or put in place: a fixed head, and four strings.

There is one for every file of a tree, and `plain` would take longer over it than the kernel over the file.
"""

from __future__ import annotations

import struct

from . import Violation, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    # The arguments of `pack`.
    Record = tuple[str, bytes, int, int, int, int, int, bytes, bytes, bytes]

KINDS = ("file", "directory", "link", "hardlink", "fifo", "other", "listing", "deleted", "emptied")
# As an owner: leave it alone.
NO_ID = -1
# As a file's size: its content goes on until an END frame.
UNTIL_END = -1
# As much content as a record has room for, beside the longest names.
MOST_INLINE = frames.MAX_DATA // 4

_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_HEAD = struct.Struct("!BHqqqqIII")
_HEAD_SIZE = _HEAD.size
_EARLIEST, _LATEST = -(2**63), 2**63 - 1


def pack(
    kind: str,
    path: bytes,
    mode: int = 0,
    uid: int = NO_ID,
    gid: int = NO_ID,
    modified: int = 0,
    size: int = 0,
    target: bytes = b"",
    capabilities: bytes = b"",
    data: bytes = b"",
) -> bytes:
    """A MESSAGE frame. Its `size` bytes of content begin with `data`, and the rest follow in DATA frames."""
    if not _EARLIEST <= modified <= _LATEST:
        modified = _EARLIEST if modified < 0 else _LATEST
    head = _HEAD.pack(
        _NUMBERS[kind], mode, uid, gid, modified, size, len(path), len(target), len(capabilities)
    )
    return frames.pack(frames.MESSAGE, 0, 0, b"".join((head, path, target, capabilities, data)))


def unpack(payload: bytes) -> Record:
    """Only its shape is checked."""
    if len(payload) < _HEAD_SIZE:
        raise Violation("a file's description is cut short")
    number, mode, uid, gid, modified, size, first, second, third = _HEAD.unpack_from(payload)
    first += _HEAD_SIZE
    second += first
    third += second
    if number >= len(KINDS) or third > len(payload):
        raise Violation("a file's description is malformed")
    path, target, capabilities = payload[_HEAD_SIZE:first], payload[first:second], payload[second:third]
    return KINDS[number], path, mode, uid, gid, modified, size, target, capabilities, payload[third:]
