"""Reading a client's JSON, field by field."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from ...errors import UnsupportedError
from ..core.refusal import Refusal

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_LONGEST_TIMEOUT = 365 * 86400


def unsupported(what: str, remedy: str = "Leave it out.") -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported by this server. {remedy}")


class Fields:
    """A JSON object. A null is the same as a field that is left out."""

    def __init__(self, value: object, name: str = "the body") -> None:
        self.given: dict[str, Any] = _checked(name, value, dict)

    @classmethod
    def parse(cls, data: bytes) -> Fields:
        try:
            return cls(json.loads(data or b"{}"))
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The request's body is not valid JSON: {error}.") from None

    def get(self, name: str, default: T) -> T:
        """It must be of the default's type."""
        value = self.given.get(name)
        return default if value is None else _checked(name, value, type(default))

    def need(self, name: str) -> str:
        if not (text := self.get(name, "")):
            raise Refusal(400, f"{name}: this is required.")
        return text

    def within(self, name: str) -> Fields:
        return Fields(self.get(name, dict[str, Any]()), name)

    def texts(self, name: str) -> list[str]:
        return [_checked(f"{name}[]", item, str) for item in self.get(name, list[object]())]

    def table(self, name: str) -> dict[str, str]:
        return {key: _checked(f"a value of {name}", x, str) for key, x in self.within(name).given.items()}

    def seconds(self, name: str, default: int) -> int:
        if not 0 <= (seconds := self.get(name, default)) <= _LONGEST_TIMEOUT:
            raise Refusal(400, f"{name}: give seconds from 0 to {_LONGEST_TIMEOUT}.")
        return seconds

    def only(self, *known: str) -> Fields:
        """A setting that would be ignored is refused, unless it is empty."""
        for name, value in self.given.items():
            if name not in known and not (value is None or value in ([], {}, "")):
                raise unsupported(f"The setting {name[:100]!r}")
        return self


def _checked(name: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise Refusal(400, f"{name}: expected {_KINDS[kind]}.")
    return value
