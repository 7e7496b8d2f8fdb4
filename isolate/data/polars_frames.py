"""Polars' frames and series. They are built from checked numbers and Python's text, never from Arrow."""

from __future__ import annotations

import array
import sys
from typing import Any

from . import cells, standard
from .reader import Reader, Unavailable, library, require
from .writer import CELL_COST, COLUMN_COST, NotData, Writer

# Each type that travels as raw bytes, and its code in both `array` and NumPy.
_NUMBERS = {
    **dict(zip(("Int8", "Int16", "Int32", "Int64"), "bhiq")),
    **dict(zip(("UInt8", "UInt16", "UInt32", "UInt64"), "BHIQ")),
    **{"Float32": "f", "Float64": "d"},
}
_AS_NUMBERS = ("Boolean", "Date", "Time", "Datetime", "Duration")
_AS_TEXT = ("String", "Categorical", "Enum", "Decimal", "Int128")
# Each list is a series of its own while its column is put together.
_LIST_COST = 256
_MOST_DAYS = 90_000_000
_UNITS_IN_A_DAY = {None: 1, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def write(writer: Writer, value: Any) -> Any:
    polars: Any = sys.modules.get("polars")
    if not hasattr(polars, "DataFrame"):
        return NotImplemented
    if isinstance(value, polars.DataFrame):
        return "polars frame", _write_all(writer, value.get_columns())
    if isinstance(value, polars.Series):
        return _write_series(writer, value)
    return NotImplemented


def _write_all(writer: Writer, columns: list[Any]) -> list[Any]:
    writer.spend(COLUMN_COST)
    return [writer.part(f"[{column.name!r}]", column, _write_series) for column in columns]


def _write_series(writer: Writer, series: Any) -> Any:
    writer.spend(COLUMN_COST)
    nulls = (
        _write_numbers(writer, series.is_null().cast(library("polars").UInt8))
        if series.null_count()
        else None
    )
    return "polars series", series.name, _write_values(writer, series), nulls


def _write_values(writer: Writer, series: Any) -> Any:
    polars, dtype = library("polars"), series.dtype
    kind = dtype.base_type().__name__
    if kind in _NUMBERS:
        return _write_numbers(writer, series)
    if kind in _AS_NUMBERS:
        numbers = _write_numbers(
            writer, series.cast(polars.UInt8) if kind == "Boolean" else series.to_physical()
        )
        return "cast", kind, numbers, getattr(dtype, "time_unit", None), getattr(dtype, "time_zone", None)
    writer.check(CELL_COST * len(series))
    if kind in _AS_TEXT:
        categories = cells.write(writer, dtype.categories.to_list()) if kind == "Enum" else None
        settings = [dtype.precision, dtype.scale] if kind == "Decimal" else categories
        return "text", kind, cells.write(writer, series.cast(polars.String).to_list()), settings
    if kind in ("Binary", "Null"):
        return "bytes", kind, cells.write(writer, series.to_list())
    if kind == "Struct" and dtype.fields:
        return "struct", _write_all(writer, series.struct.unnest().get_columns())
    if kind == "List" or (kind == "Array" and not series.null_count()):
        writer.spend(_LIST_COST * len(series))
        lists = series if kind == "List" else series.arr.to_list()
        lengths = lists.list.len().fill_null(0).cast(polars.UInt32)
        filled = lists.filter(lengths > 0)
        members = filled.explode() if len(filled) else polars.Series(dtype=lists.dtype.inner)
        width = dtype.size if kind == "Array" else None
        return "lists", _write_numbers(writer, lengths), _write_series(writer, members), width
    raise NotData(f"has the dtype {dtype}, which is not data. Convert it with cast()")


def _has_numpy() -> bool:
    """Polars does without it, but then each number passes through Python."""
    try:
        return bool(library("numpy"))
    except Unavailable:
        return False


def _write_numbers(writer: Writer, series: Any) -> Any:
    kind = series.dtype.base_type().__name__
    writer.spend(COLUMN_COST)
    writer.check(len(series) * array.array(_NUMBERS[kind]).itemsize)
    filled = series.fill_null(strategy="zero") if series.null_count() else series
    raw = (
        filled.to_numpy().ravel().view("u1")
        if _has_numpy()
        else array.array(_NUMBERS[kind], filled.to_list())
    )
    return "numbers", kind, len(series), writer.buffer(raw)


def _numbers(reader: Reader, kind: str, count: int, number: int) -> Any:
    require(kind in _NUMBERS, "a column's type is not allowed")
    reader.spend(COLUMN_COST)
    code: Any = _NUMBERS[kind]
    content = reader.buffer(number, count * array.array(code).itemsize)
    polars = library("polars")
    values = library("numpy").frombuffer(content, code) if _has_numpy() else content.cast(code).tolist()
    return polars.Series(values=values, dtype=getattr(polars, kind))


def _read_numbers(reader: Reader, tree: Any) -> Any:
    return reader.node(tree, {"numbers": _VALUES["numbers"]})


def _cast(reader: Reader, kind: str, numbers: Any, unit: Any, zone: Any) -> Any:
    is_allowed = kind in _AS_NUMBERS and unit in (None, "ms", "us", "ns")
    is_offset = type(zone) is str and len(zone) == 6 and zone[0] in "+-"
    require(
        is_allowed and (zone is None or is_offset or standard.is_zone_name(zone)), "a type is not allowed"
    )
    series, dtype = _read_numbers(reader, numbers), getattr(library("polars"), kind)
    if kind in ("Date", "Datetime") and len(series):
        # Polars would hold such a date, and panic in whoever prints it.
        most = _MOST_DAYS * _UNITS_IN_A_DAY[unit]
        if series.min() < -most or series.max() > most:
            raise Unavailable("it has a date more than 240,000 years away")
    return series.cast(dtype(*filter(None, (unit, zone))))


def _read_cells(reader: Reader, tree: Any, kind: type) -> list[Any]:
    values = cells.read(reader, tree)
    require(set(map(type, values)) <= {kind, type(None)}, "a column's value is not of its type")
    return values


def _text(reader: Reader, kind: str, tree: Any, settings: Any) -> Any:
    require(kind in _AS_TEXT, "a column's type is not allowed")
    texts, polars = _read_cells(reader, tree, str), library("polars")
    dtype = getattr(polars, kind)
    if kind == "Enum":
        dtype = dtype(_read_cells(reader, settings, str))
    elif kind == "Decimal":
        is_pair = type(settings) is list and len(settings) == 2
        require(is_pair and all(each in (None, *range(39)) for each in settings), "a scale is out of range")
        dtype = dtype(*settings)
    return polars.Series(values=texts, dtype=polars.String).cast(dtype)


def _bytes(reader: Reader, kind: str, tree: Any) -> Any:
    require(kind in ("Binary", "Null"), "a column's type is not allowed")
    values, polars = _read_cells(reader, tree, bytes), library("polars")
    return polars.Series(values=values, dtype=getattr(polars, kind))


def _lists(reader: Reader, lengths_tree: Any, members_tree: Any, width: Any) -> Any:
    numbers, polars = _read_numbers(reader, lengths_tree), library("polars")
    reader.spend(_LIST_COST * len(numbers))
    lengths, members = numbers.to_list(), _read_series(reader, members_tree)
    is_even = width is None or (type(width) is int and 0 <= width < 2**31 and set(lengths) <= {width})
    require(
        numbers.dtype == polars.UInt32 and is_even and sum(lengths) == len(members),
        "lists' lengths are wrong",
    )
    rows, at = [], 0
    for length in lengths:
        rows.append(members.slice(at, length))
        at += length
    lists = polars.Series(values=rows, dtype=polars.List(members.dtype))
    return lists if width is None else lists.list.to_array(width)


def _series(reader: Reader, name: str, values: Any, nulls: Any) -> Any:
    reader.spend(COLUMN_COST)
    series, polars = reader.node(values, _VALUES), library("polars")
    if nulls is not None:
        missing = _read_numbers(reader, nulls)
        require(len(missing) == len(series), "a mask does not match its column")
        if series.null_count() < len(series):
            series = polars.select(polars.when(missing == 0).then(series)).to_series()
    return series.alias(name)


def _read_series(reader: Reader, tree: Any) -> Any:
    return reader.node(tree, {"polars series": KINDS["polars series"]})


def _frame(reader: Reader, trees: list[Any]) -> Any:
    reader.spend(COLUMN_COST)
    columns = [_read_series(reader, tree) for tree in trees]
    require(len(set(map(len, columns))) <= 1, "a frame's columns differ in length")
    require(len({column.name for column in columns}) == len(columns), "two columns have one name")
    return library("polars").DataFrame({column.name: column for column in columns})


_VALUES: dict[str, tuple[Any, ...]] = {
    "numbers": (_numbers, str, int, int),
    "cast": (_cast, str, tuple, object, object),
    "text": (_text, str, tuple, object),
    "bytes": (_bytes, str, tuple),
    "struct": (lambda reader, trees: _frame(reader, trees).to_struct(), list),
    "lists": (_lists, tuple, tuple, object),
}
KINDS: dict[str, tuple[Any, ...]] = {
    "polars frame": (_frame, list),
    "polars series": (_series, str, tuple, object),
}
