"""The standard library's values: dates, times, zones, decimals, UUIDs, sets, and dicts with any keys."""

from __future__ import annotations

import datetime as dt
import decimal
import re
import sys
import uuid
from typing import Any

from .reader import Reader, Unavailable, library, require
from .writer import NotData, Writer, type_name

_MICROSECOND = dt.timedelta(microseconds=1)
# No dots, so it names no file outside the database. pandas reads a path after "dateutil/".
_ZONE_NAME = re.compile(r"(?!dateutil/)[A-Za-z][\w+-]{0,30}(/[\w+-]{1,30}){0,3}", re.ASCII)


def write(writer: Writer, value: Any) -> Any:
    if isinstance(value, dt.datetime):
        wall = (dt.datetime.combine(value.date(), value.time()) - dt.datetime.min) // _MICROSECOND
        offset = value.utcoffset() or dt.timedelta()
        return "datetime", wall, value.fold, write_zone(value.tzinfo), offset // _MICROSECOND
    if isinstance(value, dt.date):
        return "date", value.toordinal()
    if isinstance(value, dt.time):
        return "time", value.replace(tzinfo=None).isoformat(), value.fold, write_zone(value.tzinfo)
    if isinstance(value, dt.timedelta):
        return "duration", value // _MICROSECOND
    if isinstance(value, decimal.Decimal):
        return "decimal", decimal.Decimal.__str__(value)
    if isinstance(value, uuid.UUID):
        return "uuid", value.bytes
    if type(value) is complex:
        return "complex", value.real, value.imag
    return NotImplemented


def write_zone(zone: Any) -> Any:
    """A name from the IANA database, or a fixed offset with the name that it was given."""
    if zone is None:
        return None
    # As zoneinfo, pytz and dateutil have it.
    file = getattr(zone, "_filename", None) or ""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or file.rpartition("zoneinfo/")[2]
    if is_zone_name(name):
        return name
    offset = zone.utcoffset(None)
    if offset is None:
        raise NotData(f"has a time zone of type {type_name(zone)}, with no IANA name. Convert it to UTC")
    label = zone.tzname(None)
    return [offset // _MICROSECOND, None if label == dt.timezone(offset).tzname(None) else label]


def is_zone_name(name: object) -> bool:
    return isinstance(name, str) and bool(_ZONE_NAME.fullmatch(name))


def read_zone(zone: Any) -> Any:
    if zone is None:
        return None
    if type(zone) is list:
        require(list(map(type, zone)) in ([int, str], [int, type(None)]), "a time zone's offset is wrong")
        return dt.timezone(zone[0] * _MICROSECOND, *filter(None, zone[1:]))
    require(is_zone_name(zone), "a time zone's name is not one")
    find = library("zoneinfo").ZoneInfo if sys.version_info >= (3, 9) else library("pytz").timezone
    try:
        return find(zone)
    except (KeyError, ValueError, OSError):
        raise Unavailable(f"the time zone {zone} is unknown there. Install tzdata, or use UTC") from None


def _datetime(reader: Reader, wall: int, fold: int, zone: Any, offset: int) -> dt.datetime:
    tzinfo = read_zone(zone)
    value = (dt.datetime.min + wall * _MICROSECOND).replace(fold=fold, tzinfo=tzinfo)
    if tzinfo is None or value.utcoffset() == offset * _MICROSECOND:
        return value
    # pytz sets no fold, and two databases may disagree. The instant is what must survive.
    return value.replace(tzinfo=dt.timezone(offset * _MICROSECOND)).astimezone(tzinfo)


def _time(reader: Reader, text: str, fold: int, zone: Any) -> dt.time:
    return dt.time.fromisoformat(text).replace(fold=fold, tzinfo=read_zone(zone))


def _set(reader: Reader, members: list[Any]) -> set[Any]:
    built: set[Any] = set()
    reader.fill(built.update, reader.read(members))
    return built


def _dict(reader: Reader, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    require(len(keys) == len(values), "a dict has more or fewer values than keys")
    built: dict[Any, Any] = {}
    reader.fill(built.update, list(zip(reader.read(keys), reader.read(values))))
    return built


KINDS: dict[str, tuple[Any, ...]] = {
    "datetime": (_datetime, int, int, object, int),
    "date": (lambda _, day: dt.date.fromordinal(day), int),
    "time": (_time, str, int, object),
    "duration": (lambda _, count: count * _MICROSECOND, int),
    "decimal": (lambda _, text: decimal.Decimal(text), str),
    "uuid": (lambda _, raw: uuid.UUID(bytes=raw), bytes),
    "complex": (lambda _, real, imaginary: complex(real, imaginary), float, float),
    "set": (_set, list),
    "frozenset": (lambda reader, members: frozenset(_set(reader, members)), list),
    "dict": (_dict, list, list),
}
