"""Values as JSON. What JSON lacks is an object with one key that begins with `$`, as in `Result.to_dict`.

Neither side trusts the other, so decoding builds only plain data and the records that the reader lists.
"""

from __future__ import annotations

import base64
import json
import math
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from ...describe.description import Description
from ...handles.files import FileInfo
from ...policy import Network
from ...result import Denial, ErrorInfo, Result, Usage
from ...shared import Violation
from ...verify.verification import Check, Verification

_LARGEST_INTEGER = 2**63
_ARGUMENTS = (Network,)
_RESULTS = (Result, ErrorInfo, Usage, Denial, FileInfo, Description, Verification, Check)
RECORDS: tuple[Any, ...] = (*_ARGUMENTS, *_RESULTS)
_FIELDS = {kind: [(each.alias, each.name) for each in attrs.fields(kind)] for kind in RECORDS}
_MOST_OTHER_KEYS = 100


def _dict(pairs: list[Any]) -> dict[Any, Any]:
    """Numbers can be chosen to share a hash, and then each takes as long as all before it."""
    if sum(not isinstance(key, str) for key, _ in pairs) > _MOST_OTHER_KEYS:
        raise ValueError("the keys of a large $dict must be text")
    return dict(pairs)


_TAGS: dict[str, tuple[type, Callable[[Any], object]]] = {
    "$bytes": (str, lambda text: base64.b64decode(text, validate=True)),
    "$float": (str, float),
    "$int": (str, lambda text: int(text, 16)),
    "$tuple": (list, tuple),
    "$dict": (list, _dict),
}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: object) -> bytes:
    """One line, without its end."""
    return _encode(_tagged(value)).encode()


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return value if abs(value) < _LARGEST_INTEGER else {"$int": hex(value)}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"$bytes": base64.b64encode(value).decode()}
    if fields := _FIELDS.get(type(value)):
        return {"$type": type(value).__name__, **{key: _tagged(getattr(value, name)) for key, name in fields}}
    if isinstance(value, tuple):
        return {"$tuple": list(map(_tagged, value))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, os.PathLike):
        return path_text(value)
    if isinstance(value, Iterable):
        return list(map(_tagged, value))
    raise TypeError(f"A value of type {type(value).__name__} cannot be sent to the service")


def path_text(path: str | os.PathLike[str]) -> str:
    """A path in the sandbox has slashes, whatever the client's system."""
    return path.as_posix() if isinstance(path, pathlib.PurePath) else os.fspath(path)


def _decoder(kinds: Iterable[type]) -> Callable[[bytes], dict[str, Any]]:
    known = {kind.__name__: (kind, {key for key, _ in _FIELDS[kind]}) for kind in kinds}

    def untagged(record: dict[str, Any]) -> object:
        if "$type" in record:
            kind, keys = known[record["$type"]]
            # A newer service may say more.
            return kind(**{key: value for key, value in record.items() if key in keys})
        if len(record) == 1 and (tag := next(iter(record))) in _TAGS:
            wanted, build = _TAGS[tag]
            if type(record[tag]) is not wanted:
                raise TypeError(f"{tag} takes a {wanted.__name__}")
            return build(record[tag])
        return record

    parse = json.JSONDecoder(object_hook=untagged).decode

    def decode(line: bytes) -> dict[str, Any]:
        try:
            record = parse(line.decode("utf-8-sig"))
        except KeyError as error:
            raise Violation(f"the $type {str(error)[:100]} is unknown") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise Violation(f"the JSON is malformed: {str(error)[:300]}") from None
        if type(record) is not dict:
            raise Violation("the JSON is not an object")
        return record

    return decode


decode_arguments = _decoder(_ARGUMENTS)
decode_data = _decoder(())
decode_reply = _decoder(_RESULTS)
