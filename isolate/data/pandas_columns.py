"""The columns and indexes of pandas, in a form that does not depend on its version."""

from __future__ import annotations

import re
from typing import Any

from . import arrays, cells, standard
from .reader import Reader, Unavailable, library, require
from .writer import CELL_COST, COLUMN_COST, NotData, Writer

# By class, since their aliases, such as "M", differ between versions. Those with a calendar are left out.
_OFFSET = re.compile(
    r"B?(Year|HalfYear|Quarter)(Begin|End)|(Business|Semi)?Month(Begin|End)|(Last)?Week(OfMonth)?"
    r"|(Business)?Day|Hour|Minute|Second|Milli|Micro|Nano|DateOffset"
)
_ARROW_TYPE = re.compile(
    r"u?int(8|16|32|64)|float|double|bool|null|(large_)?(string|binary)|date32\[day\]"
    r"|(timestamp|duration|time32|time64)\[[mun]?s\]"
)


def write_column(writer: Writer, column: Any) -> Any:
    """Takes a series, an index or an extension array."""
    pandas, numpy, dtype = library("pandas"), library("numpy"), column.dtype
    if isinstance(dtype, numpy.dtype):
        if dtype.kind in "SUV":
            raise NotData(f"has the dtype {dtype}, which is not data. Convert it with astype()")
        return "numpy", arrays.write_array(writer, numpy.asarray(column))
    array = getattr(column, "array", column)
    if isinstance(dtype, pandas.CategoricalDtype):
        categories = writer.part(".categories", dtype.categories, write_index)
        return "categorical", arrays.write_array(writer, array.codes), categories, bool(dtype.ordered)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        instants = numpy.asarray(array.tz_convert(None))
        return "zoned", arrays.write_array(writer, instants), standard.write_zone(dtype.tz)
    if isinstance(dtype, pandas.StringDtype):
        texts = _write_cells(writer, array)
        return "string", texts, dtype.storage != "python", dtype.na_value is pandas.NA
    if isinstance(dtype, pandas.PeriodDtype):
        return "periods", arrays.write_array(writer, array.asi8), write_offset(dtype.freq)
    if isinstance(dtype, pandas.IntervalDtype):
        return "intervals", write_column(writer, array.left), write_column(writer, array.right), array.closed
    if isinstance(
        array, (pandas.arrays.IntegerArray, pandas.arrays.FloatingArray, pandas.arrays.BooleanArray)
    ):
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return "nullable", arrays.write_array(writer, values), arrays.write_array(writer, array.isna())
    if _ARROW_TYPE.fullmatch(str(getattr(dtype, "pyarrow_dtype", ""))):
        return "arrow", _write_cells(writer, array), str(dtype.pyarrow_dtype)
    raise NotData(f"has the dtype {dtype}, which is not data. Convert it with astype()")


def _write_cells(writer: Writer, array: Any) -> Any:
    writer.check(CELL_COST * len(array))
    return cells.write(writer, library("numpy").where(array.isna(), None, array.astype(object)).tolist())


def write_index(writer: Writer, index: Any) -> Any:
    pandas = library("pandas")
    writer.spend(COLUMN_COST)
    if isinstance(index, pandas.MultiIndex):
        levels = [writer.part(f".levels[{n}]", level, write_index) for n, level in enumerate(index.levels)]
        codes = [arrays.write_array(writer, each) for each in index.codes]
        return "multi index", levels, codes, writer.part(".names", list(index.names))
    name = writer.part(".name", index.name)
    if isinstance(index, pandas.RangeIndex):
        writer.spend(len(index))
        return "range index", int(index.start), int(index.stop), int(index.step), name
    has_frequency = isinstance(index, (pandas.DatetimeIndex, pandas.TimedeltaIndex))
    return "index", write_column(writer, index), name, write_offset(index.freq) if has_frequency else None


def write_offset(offset: Any) -> Any:
    name = type(offset).__name__
    if not _OFFSET.fullmatch(name):
        return None
    # A business day's `offset` is a duration, and as a rule none.
    settings = {key: value for key, value in offset.kwds.items() if value or isinstance(value, int)}
    if not all(isinstance(value, int) for value in settings.values()):
        return None
    return "offset", name, int(offset.n), bool(offset.normalize), settings


def read_offset(reader: Reader, tree: Any) -> Any:
    return reader.node(tree, {"offset": (_offset, str, int, bool, dict)})


def _offset(reader: Reader, name: str, count: int, normalize: bool, settings: dict[str, Any]) -> Any:
    is_small = all(type(value) is int and abs(value) < 2**63 for value in (count, *settings.values()))
    require(_OFFSET.fullmatch(name) and is_small, "a frequency is not allowed")
    return getattr(library("pandas").offsets, name)(count, normalize, **settings)


def read_column(reader: Reader, tree: Any) -> Any:
    """An array that a series or an index can hold."""
    return reader.node(tree, _COLUMNS)


def own_dtype(column: Any) -> Any:
    """For a constructor, which would otherwise look for dates and text among objects."""
    return object if column.dtype == object else None


def pandas_zone(zone: Any) -> Any:
    """A name is left for pandas to look up, since each version has a library that it prefers."""
    return zone if standard.is_zone_name(zone) else standard.read_zone(zone)


def _codes(reader: Reader, tree: Any, count: int) -> Any:
    codes = arrays.read_column(reader, tree, "i")
    require(codes.min(initial=-1) == -1 and codes.max(initial=-1) < count, "a code is out of range")
    return codes


def _distinct(reader: Reader, tree: Any) -> Any:
    """An index whose values pandas will check to be distinct."""
    index = reader.node(tree, INDEXES)
    reader.try_keys(index)
    return index


def _categorical(reader: Reader, codes: Any, categories: Any, ordered: bool) -> Any:
    index = _distinct(reader, categories)
    return library("pandas").Categorical.from_codes(_codes(reader, codes, len(index)), index, ordered)


def _zoned(reader: Reader, instants: Any, zone: Any) -> Any:
    index = library("pandas").DatetimeIndex(arrays.read_column(reader, instants, "M"))
    return index.tz_localize("UTC").tz_convert(pandas_zone(zone)).array


def _string(reader: Reader, tree: Any, uses_arrow: bool, is_nullable: bool) -> Any:
    texts, pandas = cells.read(reader, tree), library("pandas")
    require(set(map(type, texts)) <= {str, type(None)}, "a column of text holds something else")
    values = library("numpy").array(texts, object)
    if not is_nullable and tuple(map(int, pandas.__version__.split(".")[:2])) < (2, 3):
        values[pandas.isna(values)] = float("nan")  # this is how text was held before there was a `str`
        return values
    missing = {} if is_nullable else {"na_value": float("nan")}
    try:
        dtype = pandas.StringDtype("pyarrow" if uses_arrow else "python", **missing)
    except ImportError:  # the storage changes no value
        dtype = pandas.StringDtype("python", **missing)
    return pandas.array(values, dtype)


def _periods(reader: Reader, ordinals: Any, offset: Any) -> Any:
    pandas = library("pandas")
    dtype = pandas.PeriodDtype(read_offset(reader, offset))
    return pandas.arrays.PeriodArray(arrays.read_column(reader, ordinals, "i"), dtype=dtype)


def _intervals(reader: Reader, left: Any, right: Any, closed: str) -> Any:
    starts, ends = read_column(reader, left), read_column(reader, right)
    require(len(starts) == len(ends), "the ends of intervals differ in length")
    return library("pandas").arrays.IntervalArray.from_arrays(starts, ends, closed)


def _nullable(reader: Reader, data: Any, mask: Any) -> Any:
    values, missing = arrays.read_column(reader, data, "biuf"), arrays.read_column(reader, mask, "b")
    require(len(values) == len(missing), "a mask does not match its column")
    name = {"b": "BooleanArray", "f": "FloatingArray"}.get(values.dtype.kind, "IntegerArray")
    return getattr(library("pandas").arrays, name)(values, missing)


def _arrow(reader: Reader, tree: Any, name: str) -> Any:
    require(_ARROW_TYPE.fullmatch(name), "a column's type is not allowed")
    values, pandas = cells.read(reader, tree), library("pandas")
    return pandas.array(values, pandas.ArrowDtype(library("pyarrow").type_for_alias(name)))


def _numpy(reader: Reader, tree: Any) -> Any:
    return arrays.read_column(reader, tree, "biufcMmO")


def _index(reader: Reader, tree: Any, name: Any, offset: Any) -> Any:
    reader.spend(COLUMN_COST)
    column, pandas = read_column(reader, tree), library("pandas")
    index = pandas.Index(column, own_dtype(column), name=reader.read(name), tupleize_cols=False)
    if offset is None:
        return index
    require(isinstance(index, (pandas.DatetimeIndex, pandas.TimedeltaIndex)), "a frequency is not allowed")
    try:
        frequency = read_offset(reader, offset)
        _check_steps(reader, index, frequency)
        return type(index)(index, freq=frequency)
    except ValueError as error:
        raise Unavailable(f"its index's frequency does not hold there ({error}). Set it to None") from None


def _check_steps(reader: Reader, index: Any, frequency: Any) -> None:
    """To check a frequency that it cannot infer, pandas steps to an end that may be any distance away."""
    pandas = library("pandas")
    if isinstance(frequency, (pandas.offsets.Tick, pandas.offsets.Day)) or not len(index):
        return
    # From pandas 3.1 on, the public name warns that its type will change.
    inferred = "_inferred_freq_str" if hasattr(type(index.array), "_inferred_freq_str") else "inferred_freq"
    if isinstance(index, pandas.TimedeltaIndex) or getattr(index.array, inferred) == frequency.freqstr:
        return
    # Older versions apply a `DateOffset` once for each of its `n`.
    reader.steps_left -= len(index) * (abs(frequency.n) if type(frequency) is pandas.DateOffset else 1)
    if reader.steps_left < 0:
        raise ValueError("it would take too long to check")
    moment, is_rising = index[0].tz_localize(None), frequency.n >= 0
    moment = frequency.rollforward(moment) if is_rising else frequency.rollback(moment)
    end = moment + (len(index) - 1) * frequency if len(index) > 1 else moment
    for _ in range(len(index) + 1):
        if moment >= end if is_rising else moment <= end:
            return
        moment += frequency
    raise ValueError("it has more steps than the index has rows")


def _range_index(reader: Reader, start: int, stop: int, step: int, name: Any) -> Any:
    require(step and all(abs(number) <= 2**63 for number in (start, stop, step)), "a range is not one")
    reader.spend(COLUMN_COST + max(0, -((start - stop) // step)))
    return library("pandas").RangeIndex(start, stop, step, name=reader.read(name))


def _multi_index(reader: Reader, level_trees: list[Any], code_trees: list[Any], names: list[Any]) -> Any:
    reader.spend(COLUMN_COST)
    require(len(level_trees) == len(code_trees) == len(names), "an index's levels do not match")
    levels = [_distinct(reader, tree) for tree in level_trees]
    codes = [_codes(reader, tree, len(level)) for tree, level in zip(code_trees, levels)]
    require(len(set(map(len, codes))) == 1, "an index's levels differ in length")
    return library("pandas").MultiIndex(levels, codes, names=reader.read(names))


_COLUMNS: dict[str, tuple[Any, ...]] = {
    "numpy": (_numpy, tuple),
    "categorical": (_categorical, tuple, tuple, bool),
    "zoned": (_zoned, tuple, object),
    "string": (_string, tuple, bool, bool),
    "periods": (_periods, tuple, tuple),
    "intervals": (_intervals, tuple, tuple, str),
    "nullable": (_nullable, tuple, tuple),
    "arrow": (_arrow, tuple, str),
}
INDEXES: dict[str, tuple[Any, ...]] = {
    "index": (_index, tuple, object, object),
    "range index": (_range_index, int, int, int, object),
    "multi index": (_multi_index, list, list, list),
}
