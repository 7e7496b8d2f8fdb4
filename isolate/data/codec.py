"""The format: a header, a tree and the buffers' sizes as plain data, and then the buffers."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from ..shared import Violation, plain
from . import arrays, pandas_frames, polars_frames, standard
from .reader import Reader, Unavailable, require
from .writer import ALIGNMENT, ITEM_COST, NotData, TooLarge, Writer

# The format's name and version, and the sizes of the tree and of the list of sizes.
_HEADER = struct.Struct("!4sII")
_MAGIC = b"ISD\x01"
_LARGEST_TREE = 2**31
# The tree may take one part in so many of the limit, since its text can grow fourfold when it is decoded.
_TREE_SHARE = 4

# pandas goes first, since its timestamps are also the standard library's.
_WRITERS = (pandas_frames.write, standard.write, arrays.write, polars_frames.write)
_KINDS = {**standard.KINDS, **arrays.KINDS, **pandas_frames.KINDS, **polars_frames.KINDS}


class Encoded:
    """Data as pieces of bytes, for whoever passes it on. They may be views of the value's own memory."""

    def __init__(self, *pieces: bytes | bytearray | memoryview) -> None:
        self.pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def chunks(self, size: int) -> Iterator[memoryview]:
        for piece in self.pieces:
            for at in range(0, len(piece), size):
                yield memoryview(piece)[at : at + size]


def encode(value: object, limit: int, name: str = "value", *, keeps_scalars: bool = True) -> Encoded:
    """Raises `NotData`, whose path starts with `name`. An `Encoded` is returned as it is.

    Without `keeps_scalars`, NumPy's numbers and text become Python's outside arrays, as in plain data.
    """
    writer = Writer(_WRITERS, limit, keeps_scalars)
    try:
        if isinstance(value, Encoded):
            writer.spend(len(value))
            return value
        return _lay_out(writer, writer.write(value), limit)
    except NotData as problem:
        problem.path = name if isinstance(problem, TooLarge) else name + problem.path
        raise


def _lay_out(writer: Writer, tree: Any, limit: int) -> Encoded:
    try:
        head = plain.encode(tree, min(limit // _TREE_SHARE, _LARGEST_TREE), limit // ITEM_COST)
    except plain.TooLarge as problem:
        raise TooLarge(f"{str(problem).partition(' ')[2]} outside its columns") from None
    except plain.NotPlain:
        raise NotData(f"is nested more than {plain.MAX_DEPTH} deep") from None
    sizes = plain.encode([len(buffer) for buffer in writer.buffers])
    start = _HEADER.pack(_MAGIC, len(head), len(sizes))
    gap = -(len(start) + len(head) + len(sizes)) % ALIGNMENT
    writer.spend(len(start) + len(head) + len(sizes) + gap)
    pieces: list[Any] = [start, head, sizes, bytes(gap)]
    for buffer in writer.buffers:
        pieces += [buffer, bytes(-len(buffer) % ALIGNMENT)]
    return Encoded(*filter(len, pieces))


def decode(data: Encoded | bytes | bytearray | memoryview, limit: int) -> Any:
    """Raises `Violation` or `Unavailable`. Arrays keep their values in a `bytearray`, which is not copied."""
    require(len(data) <= limit, "it passes the limit")
    view = _writable(data.pieces if isinstance(data, Encoded) else [data])
    require(len(view) >= _HEADER.size and view[:4] == _MAGIC, "it is not data, or is of another version")
    _, head, table = _HEADER.unpack_from(view)
    require(head <= limit // _TREE_SHARE and table <= limit // _TREE_SHARE, "it passes the limit")
    head += _HEADER.size
    at = head + table
    sizes = plain.decode(bytes(view[head:at]), limit // (16 * ITEM_COST))
    require(type(sizes) is list and all(type(size) is int and size >= 0 for size in sizes), "bad sizes")
    buffers = []
    for size in sizes:
        at += -at % ALIGNMENT
        require(at + size <= len(view), "a column is cut short")
        buffers.append(view[at : at + size])
        at += size
    require(at + -at % ALIGNMENT == len(view), "the size is wrong")
    tree = plain.decode(bytes(view[_HEADER.size : head]), limit // ITEM_COST)
    try:
        return Reader(_KINDS, buffers, limit - len(view)).read(tree)
    except (Violation, Unavailable, MemoryError):
        raise
    except BaseException as error:
        # A library refused a value that was well formed. A panic in Polars is no `Exception`.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise Unavailable(f"it cannot be built there ({type(error).__name__}: {str(error)[:300]})") from None


def _writable(pieces: Sequence[bytes | bytearray | memoryview]) -> memoryview:
    if len(pieces) == 1 and not memoryview(pieces[0]).readonly:
        return memoryview(pieces[0])
    return memoryview(bytearray().join(pieces))
