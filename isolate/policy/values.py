"""Reading settings as people write them. Each reader takes the field's name, for its error."""

from __future__ import annotations

import datetime
import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, TypeVar

import attrs

from ..errors import PolicyError, suggest
from . import misplaced

T = TypeVar("T")

_LONGEST_PATH = 4095
_BYTES_PER_UNIT = {"B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("iB", 1024), ("i", 1024), ("", 1024), ("B", 1000))
}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SPELT_OUT = {
    **{"msec": "ms", "millisecond": "ms", "sec": "s", "second": "s", "min": "m", "minute": "m"},
    **{"hr": "h", "hour": "h", "day": "d", "week": "w"},
    **{"byte": "b", "kilobyte": "kb", "megabyte": "mb", "gigabyte": "gb", "terabyte": "tb"},
}
_QUANTITY = re.compile(r"\s*(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*([^\W\d]*)\s*")
# Between the parts of "1h30m" or "1 hour, 30 minutes".
_NEXT_PART = re.compile(r"(?<=[^\W\d_])(?:,? and |,? ?)(?=\d)")
_TIMES = "30, '30s', '5 minutes' or '1h30m'"
# What the kernel's counters and timers can hold, with room to spare.
_LARGEST_SIZE = 2**60
_LARGEST_NUMBER = 10**6 * 2


class FrozenMapping(Mapping[str, str]):
    """Text by name. Unlike a mapping proxy, it can be hashed and pickled."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> str:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def _quantity(name: str, value: object, units: Mapping[str, float], example: str) -> Decimal:
    if isinstance(value, int | float) and not isinstance(value, bool) and Decimal(value).is_finite():
        return Decimal(value)
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if not match:
        raise PolicyError(f"{name}: cannot read {value!r}. Write it like {example}.")
    factors = {unit.lower(): factor for unit, factor in units.items()} | {"": 1}
    unit = _SPELT_OUT.get(match[2].lower().removesuffix("s"), match[2].lower())
    if unit not in factors:
        advice = suggest(match[2], units) if units else f"Write it like {example}."
        raise PolicyError(f"{name}: unknown unit in {value!r}. {advice}")
    return Decimal(match[1]) * Decimal(str(factors[unit]))


def size(name: str, value: object, *, least: int = 1) -> int:
    """Bytes. `MB` is a million; `MiB` and a bare `M` are 2**20, as in Docker and Kubernetes' `Mi`."""
    amount = _quantity(name, value, _BYTES_PER_UNIT, "'512MiB' or a number of bytes")
    if amount > _LARGEST_SIZE:
        raise PolicyError(f"{name}: the value is out of range; the most is {in_units(_LARGEST_SIZE)}.")
    if amount < least:
        bare = " A bare number counts bytes, so give a unit, as in '512MiB'."
        raise PolicyError(
            f"{name}: {value!r} is too small; the least is {in_units(least)}."
            + (bare if amount > 0 and not _has_unit(value) else "")
        )
    return int(amount)


def _has_unit(value: object) -> bool:
    return isinstance(value, str) and value.rstrip()[-1:].isalpha()


def in_units(count: int) -> str:
    unit = next(unit for unit in ("TiB", "GiB", "MiB", "KiB", "B") if not count % _BYTES_PER_UNIT[unit])
    return f"'{count // _BYTES_PER_UNIT[unit]}{unit}'"


def _positive(name: str, value: object, amount: Decimal, unit: str = "") -> float:
    if not 0 < amount <= _LARGEST_NUMBER:
        raise PolicyError(
            f"{name}: {value!r} must be above 0 and at most {_LARGEST_NUMBER}{unit}; None means no limit."
        )
    return float(amount)


def seconds(name: str, value: object) -> float:
    parts = [value.total_seconds() if isinstance(value, datetime.timedelta) else value]
    if isinstance(value, str):
        pieces = _NEXT_PART.split(value)
        # The 30 of "1h30" could be minutes or seconds.
        if all(_QUANTITY.fullmatch(piece) and _has_unit(piece) for piece in pieces):
            parts = [*pieces]
    amounts = (_quantity(name, part, _SECONDS_PER_UNIT, _TIMES) for part in parts)
    return _positive(name, value, sum(amounts, Decimal()), " seconds")


def number(name: str, value: object) -> float:
    return _positive(name, value, _quantity(name, value, {}, "2 or 0.5"))


def count(name: str, value: object) -> int:
    amount = number(name, value)
    if amount != int(amount):
        raise PolicyError(f"{name}: {value!r} is not a whole number.")
    return int(amount)


def or_none(read: Callable[..., T], name: str, value: object, **options: Any) -> T | None:
    """TOML and command lines have no null, so the word "none" stands for it."""
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    return read(name, value, **options)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"{name}: {value!r} is not true or false (without quotes).")
    return value


def choice(name: str, value: object, choices: Iterable[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise PolicyError(f"{name}: {value!r} is not valid. {suggest(value, choices)}")
    return value


def path(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise PolicyError(f"{name}: {value!r} is not a path.")
    return text


def guest_path(name: str, value: object) -> str:
    text = path(name, value)
    if len(text) > _LONGEST_PATH:
        raise PolicyError(f"{name}: a path has {_LONGEST_PATH} characters at most. Choose a shorter one.")
    if not text.startswith("/"):
        raise PolicyError(f"{name}: {text!r} must be an absolute path in the sandbox, such as '/{text}'.")
    return "/" + posixpath.normpath(text).lstrip("/")


def items(name: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise PolicyError(f"{name}: expected a list, such as [{value!r}].")
    return tuple(value)


def environment(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise PolicyError(f"{name}: expected names and values, such as {{'LANG': 'C'}}.")
    for key, text in value.items():
        if not isinstance(key, str) or not key or "=" in key or "\0" in key:
            raise PolicyError(f"{name}: {key!r} is not a variable's name.")
        if not isinstance(text, str):
            raise PolicyError(f"{name}.{key}: the value must be text, not {type(text).__name__}. Quote it.")
        if "\0" in text:
            raise PolicyError(f"{name}.{key}: a variable cannot hold a NUL character.")
    return dict(value)


def check_keys(
    name: str, given: Iterable[object], kind: type, *, others: Iterable[str] = (), in_file: bool = False
) -> None:
    """`others` are the keys that are taken in the same place, besides the fields of `kind`."""
    known = [*(field.alias for field in attrs.fields(kind)), *others]
    for key in given:
        if key not in known:
            meant = misplaced.meant(str(key))
            is_misplaced = meant not in known and "limits" in known
            advice = misplaced.advice(str(key), in_file=in_file) if is_misplaced else ""
            raise PolicyError(f"{name}: unknown setting {key!r}. {advice or suggest(meant, known)}")


def names_unknown_keywords(kind: type[T]) -> type[T]:
    """Make a misspelt keyword of an attrs class a `PolicyError` that offers the nearest field."""
    initialise = kind.__init__

    @functools.wraps(initialise)
    def checked(self: T, /, *arguments: Any, **keywords: Any) -> None:
        check_keys(kind.__name__, keywords, kind)
        initialise(self, *arguments, **keywords)

    kind.__init__ = checked  # type: ignore[method-assign, assignment]
    return kind
