"""Plain data as bytes: None, booleans, numbers, text, bytes, lists, tuples and text-keyed dicts.

A value is a tag byte, a 32-bit size, and a body. JSON has no bytes or tuples and its module is slow to
import; pickle and marshal are unsafe to read from a guest. Decoding builds nothing but the types above.
"""

from __future__ import annotations

import struct

from . import Violation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_DEPTH = 100
# A member of a list, or a key or value of a dict, takes about a hundred bytes of memory once it is decoded,
# however short its encoding. So it counts as at least this much of a limit.
ITEM_SIZE = 8

_NONE, _BOOL, _INT, _FLOAT, _TEXT, _BYTES, _LIST, _TUPLE, _DICT = b"nbifsyltd"
_HEAD = struct.Struct("!BI")
_HEAD_SIZE = _HEAD.size
_DOUBLE = struct.Struct("!d")


class NotPlain(TypeError):
    """The value cannot be encoded."""


class TooLarge(NotPlain):
    """The value is plain data, but its encoding passes the limit."""


def limit_for(output_limit: int) -> int:
    """The bytes that richer data, such as a frame, may take under this `limits.output`."""
    return 32 * max(output_limit, 1024 * 1024)


def encode(value: object, limit: int = 2**31, items: int = 0) -> bytes:
    """Encode `value` in at most `limit` bytes, and as many `items` as that allows, unless they are given.

    Subclasses travel as their plain base.
    """
    out = bytearray()
    most = items or limit // ITEM_SIZE
    _write(value, out, limit, MAX_DEPTH, [most, most])
    return bytes(out)


def _write(value: Any, out: bytearray, limit: int, depth: int, items: list[int]) -> None:
    """`items` has the number that is left, and the number that was allowed."""
    if isinstance(value, str) and len(value) <= limit:
        body = str.encode(value, "utf-8", "surrogatepass")
        out += _HEAD.pack(_TEXT, len(body)) + body
    elif value is None:
        out += _HEAD.pack(_NONE, 0)
    elif value is True or value is False:
        out += _HEAD.pack(_BOOL, value)
    elif isinstance(value, int):
        size = value.bit_length() // 8 + 1
        out += _HEAD.pack(_INT, size) + value.to_bytes(size, "big", signed=True)
    elif isinstance(value, float):
        out += _HEAD.pack(_FLOAT, _DOUBLE.size) + _DOUBLE.pack(value)
    elif isinstance(value, (bytes, bytearray)) and len(value) <= limit:
        out += _HEAD.pack(_BYTES, len(value))
        out += value
    elif isinstance(value, (str, bytes, bytearray)):
        raise TooLarge(f"it is larger than {limit} bytes")
    elif not depth:
        raise NotPlain(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
    elif isinstance(value, dict):
        _spend(items, 2 * len(value))
        out += _HEAD.pack(_DICT, len(value))
        for key, item in value.items():
            if not isinstance(key, str):
                raise NotPlain(f"a dict key is of type {type(key).__name__}, not text")
            body = str.encode(key, "utf-8", "surrogatepass")
            out += _HEAD.pack(_TEXT, len(body)) + body
            _write(item, out, limit, depth - 1, items)
    elif isinstance(value, (list, tuple)):
        _spend(items, len(value))
        out += _HEAD.pack(_LIST if isinstance(value, list) else _TUPLE, len(value))
        for item in value:
            _write(item, out, limit, depth - 1, items)
    elif _is_numpy_scalar(value):
        _write(value.item(), out, limit, depth - 1, items)
    else:
        raise NotPlain(f"{type(value).__name__} is not plain data")
    if len(out) > limit:
        raise TooLarge(f"it is larger than {limit} bytes")


def _spend(items: list[int], count: int) -> None:
    items[0] -= count
    if items[0] < 0:
        raise TooLarge(f"it has more than {items[1]} items")


def count_items(value: Any) -> int:
    """For a value that `encode` has accepted."""
    if isinstance(value, dict):
        return 2 * len(value) + sum(map(count_items, value.values()))
    return len(value) + sum(map(count_items, value)) if isinstance(value, (list, tuple)) else 0


def _is_numpy_scalar(value: Any) -> bool:
    """Dates and durations do not count: `item()` would turn some into bare integers."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return is_scalar and getattr(getattr(value, "dtype", None), "kind", "?") in "biufSU"


def decode(data: bytes, items: int = 2**31) -> Any:
    """Decode exactly one value, of at most so many `items`."""
    try:
        value, end = _read(data, 0, MAX_DEPTH, [items, items])
    except (struct.error, UnicodeDecodeError, TooLarge) as error:
        raise Violation(f"malformed data: {error}") from None
    if end != len(data):
        raise Violation("malformed data: the size is wrong")
    return value


def decode_record(data: bytes, items: int = 2**31) -> dict[str, Any]:
    """Decode a value that has to be a dict."""
    record = decode(data, items)
    if type(record) is not dict:
        raise Violation(f"expected a record, got {type(record).__name__}")
    return record


def field(record: dict[str, Any], name: str, *types: type) -> Any:
    """Take a field of a decoded record, checking its type. A missing field counts as None."""
    value = record.get(name) if type(record) is dict else NotImplemented
    if type(value) not in types:
        raise Violation(f"field {name!r} is missing or has the wrong type")
    return value


def _read(data: bytes, at: int, depth: int, items: list[int]) -> tuple[Any, int]:
    tag, size = _HEAD.unpack_from(data, at)
    at += _HEAD_SIZE
    if tag == _TEXT:
        return data[at : at + size].decode("utf-8", "surrogatepass"), at + size
    if tag == _INT:
        return int.from_bytes(data[at : at + size], "big", signed=True), at + size
    if tag == _FLOAT:
        return _DOUBLE.unpack(data[at : at + size])[0], at + size
    if tag == _NONE:
        return None, at
    if tag == _BOOL:
        return bool(size), at
    if tag == _BYTES:
        return bytes(data[at : at + size]), at + size
    if not depth:
        raise Violation(f"data is nested more than {MAX_DEPTH} deep")
    if tag == _DICT:
        _spend(items, 2 * size)
        record = {}
        for _ in range(size):
            tag, length = _HEAD.unpack_from(data, at)
            if tag != _TEXT:
                raise Violation("a dict key is not text")
            at += _HEAD_SIZE + length
            key = data[at - length : at].decode("utf-8", "surrogatepass")
            record[key], at = _read(data, at, depth - 1, items)
        return record, at
    if tag in (_LIST, _TUPLE):
        _spend(items, size)
        members = []
        for _ in range(size):
            item, at = _read(data, at, depth - 1, items)
            members.append(item)
        return (members if tag == _LIST else tuple(members)), at
    raise Violation(f"unknown data tag {tag}")
