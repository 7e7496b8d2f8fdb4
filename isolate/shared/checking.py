"""Checks a record from the guest against its definition in `messages`. It is not sent into the sandbox."""

import functools
import types
import typing
from typing import Any, Literal, TypeVar

from . import Violation

_Record = TypeVar("_Record")


def checked(kind: type[_Record], record: Any) -> _Record:
    """`record` as a message of that kind, or a `Violation`. What lies in a list or a dict is not checked."""
    if type(record) is not dict:
        raise Violation(f"expected a record, got {type(record).__name__}")
    for name, is_required, classes, choices, inner in _fields(kind):  # type: ignore[arg-type]
        if name not in record and not is_required:
            continue
        value = record.get(name, NotImplemented)
        if (classes and type(value) not in classes) or (choices and value not in choices):
            raise Violation(f"field {name!r} is missing or has the wrong type")
        if inner:
            checked(inner, value)
    return typing.cast(_Record, record)


@functools.cache
def _fields(kind: Any) -> list[tuple[str, bool, set[type], tuple[object, ...], Any]]:
    """Each field's name, whether it is required, its classes, its choices, and the message that it holds."""
    fields = []
    for name, hint in typing.get_type_hints(kind).items():
        origin, inner = typing.get_origin(hint), hint if typing.is_typeddict(hint) else None
        choices = typing.get_args(hint) if origin is Literal else ()
        members = typing.get_args(hint) if origin in (types.UnionType, typing.Union) else (hint,)
        classes = set(map(type, choices)) or {typing.get_origin(each) or each for each in members}
        classes = set() if inner or hint is object else classes
        fields.append((name, name in kind.__required_keys__, classes, choices, inner))
    return fields
