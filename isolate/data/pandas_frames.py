"""pandas' frames, series and scalars."""

from __future__ import annotations

import sys
from typing import Any

from . import arrays, standard
from . import pandas_columns as columns
from .reader import Reader, library, require
from .writer import Writer

# pandas warns of a frame in a hundred blocks, so one with more columns than this is copied into few.
_MOST_BLOCKS = 50


def write(writer: Writer, value: Any) -> Any:
    pandas: Any = sys.modules.get("pandas")
    if not hasattr(pandas, "DataFrame"):
        return NotImplemented
    if isinstance(value, pandas.DataFrame):
        names = writer.part(".columns", value.columns, columns.write_index)
        trees = writer.members(
            [column for _, column in value.items()], value.columns, write=columns.write_column
        )
        return ("pandas frame", trees, names, *_write_labels(writer, value))
    if isinstance(value, pandas.Series):
        name = writer.part(".name", value.name)
        return ("pandas series", columns.write_column(writer, value), name, *_write_labels(writer, value))
    if isinstance(value, pandas.Index):
        return columns.write_index(writer, value)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return "pandas array", columns.write_column(writer, pandas.Series(value))
    if value is pandas.NA or value is pandas.NaT:
        return ("NA",) if value is pandas.NA else ("NaT",)
    if isinstance(value, (pandas.Timestamp, pandas.Timedelta)):
        zone = standard.write_zone(getattr(value, "tzinfo", None))
        return "pandas time", arrays.write(writer, value.to_numpy()), zone
    if isinstance(value, pandas.Period):
        return "period", int(value.ordinal), columns.write_offset(value.freq)
    if isinstance(value, pandas.Interval):
        return "interval", writer.write(value.left), writer.write(value.right), value.closed
    return NotImplemented


def _write_labels(writer: Writer, value: Any) -> tuple[Any, Any]:
    return writer.part(".index", value.index, columns.write_index), writer.part(".attrs", value.attrs)


def _unlabelled(reader: Reader, tree: Any, rows: int) -> Any:
    column = columns.read_column(reader, tree)
    require(len(column) == rows, "a column's length does not match its index")
    return library("pandas").Series(column, dtype=columns.own_dtype(column), copy=False)


def _labelled(reader: Reader, value: Any, index: Any, attributes: Any) -> Any:
    value.index, value.attrs = index, reader.read(attributes)
    return value


def _frame(reader: Reader, trees: list[Any], names_tree: Any, index_tree: Any, attributes: Any) -> Any:
    names, index = reader.node(names_tree, columns.INDEXES), reader.node(index_tree, columns.INDEXES)
    require(len(names) == len(trees), "a frame has more or fewer columns than names")
    series = {place: _unlabelled(reader, tree, len(index)) for place, tree in enumerate(trees)}
    pandas = library("pandas")
    frame = pandas.DataFrame(series, pandas.RangeIndex(len(index)), copy=len(series) > _MOST_BLOCKS)
    frame.columns = names
    return _labelled(reader, frame, index, attributes)


def _series(reader: Reader, tree: Any, name: Any, index_tree: Any, attributes: Any) -> Any:
    index = reader.node(index_tree, columns.INDEXES)
    series = _unlabelled(reader, tree, len(index))
    series.name = reader.read(name)
    return _labelled(reader, series, index, attributes)


def _array(reader: Reader, tree: Any) -> Any:
    column = columns.read_column(reader, tree)
    return library("pandas").Series(column, dtype=columns.own_dtype(column), copy=False).array


def _time(reader: Reader, tree: Any, zone: Any) -> Any:
    pandas, scalar = library("pandas"), reader.node(tree, {"scalar": arrays.KINDS["scalar"]})
    if scalar.dtype.kind == "m":
        return pandas.Timedelta(scalar)
    moment = pandas.Timestamp(scalar)
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(columns.pandas_zone(zone))


def _period(reader: Reader, ordinal: int, offset: Any) -> Any:
    return library("pandas").Period(ordinal=ordinal, freq=columns.read_offset(reader, offset))


def _interval(reader: Reader, left: Any, right: Any, closed: str) -> Any:
    return library("pandas").Interval(reader.read(left), reader.read(right), closed)


KINDS: dict[str, tuple[Any, ...]] = {
    **columns.INDEXES,
    "pandas frame": (_frame, list, tuple, tuple, object),
    "pandas series": (_series, tuple, object, tuple, object),
    "pandas array": (_array, tuple),
    "pandas time": (_time, tuple, object),
    "period": (_period, int, tuple),
    "interval": (_interval, object, object, str),
    "NA": (lambda _: library("pandas").NA,),
    "NaT": (lambda _: library("pandas").NaT,),
}
