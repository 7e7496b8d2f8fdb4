"""NumPy's arrays and scalars. Only types that hold no pointers travel as raw bytes."""

from __future__ import annotations

import re
import sys
from typing import Any

from . import cells
from .reader import Reader, Unavailable, library, require
from .writer import CELL_COST, COLUMN_COST, NotData, Writer

_RAW_TYPE = re.compile(
    r"[<>|](?:(?P<number>b1|[iu][1248]|f[248]|c8|c16)|(?P<text>[SU][1-9][0-9]{0,7})"
    r"|[Mm]8(?:\[(?:[1-9][0-9]{0,5})?(?:[YMWDhms]|[munpfa]s)\])?)"
)
_MOST_DIMENSIONS = 32


def write(writer: Writer, value: Any) -> Any:
    numpy: Any = sys.modules.get("numpy")
    if numpy is None:
        return NotImplemented
    if isinstance(value, numpy.generic):
        return _write_scalar(writer, value)
    if not isinstance(value, numpy.ndarray):
        return NotImplemented
    if "numpy.ma" in sys.modules and isinstance(value, numpy.ma.MaskedArray):
        return (
            "masked array",
            write_array(writer, value.data),
            write_array(writer, numpy.ma.getmaskarray(value)),
        )
    return write_array(writer, numpy.asarray(value))


def _write_scalar(writer: Writer, value: Any) -> Any:
    dtype = value.dtype
    if dtype.kind in "SU" or (dtype.kind in "biuf" and dtype.itemsize <= 8):
        is_kept = writer.keeps_scalars and dtype.kind not in "SU"
        return ("number", dtype.str, value.item()) if is_kept else value.item()
    if not _RAW_TYPE.fullmatch(dtype.str):
        return NotImplemented
    return "scalar", dtype.str, value.tobytes()


def write_array(writer: Writer, array: Any) -> Any:
    dtype, shape = array.dtype, list(array.shape)
    if len(shape) > _MOST_DIMENSIONS:
        raise NotData(f"has more than {_MOST_DIMENSIONS} dimensions")
    writer.spend(COLUMN_COST + _size_if_empty(shape))
    if dtype.kind == "O":
        writer.check(CELL_COST * array.size)
        step = "" if array.ndim == 1 else ".flat"
        return "objects", shape, writer.part(step, array.ravel().tolist(), cells.write)
    if not _RAW_TYPE.fullmatch(dtype.str):
        raise NotData(f"has the dtype {dtype}, which is not data. Convert it with astype()")
    writer.check(array.nbytes)
    return "array", dtype.str, shape, writer.buffer(array.ravel().view("u1"))


def _product(shape: list[int]) -> int:
    count = 1
    for side in shape:
        count *= side
    return count


def _size_if_empty(shape: list[int]) -> int:
    """An array of the shape (2**40, 0) has no bytes, but whoever looks at its rows would pay for them."""
    return 0 if all(shape) else _product([side for side in shape if side])


def _count(reader: Reader, shape: list[Any]) -> int:
    is_shape = len(shape) <= _MOST_DIMENSIONS and all(
        type(side) is int and 0 <= side < 2**63 for side in shape
    )
    require(is_shape, "an array's shape is not one")
    reader.spend(COLUMN_COST + _size_if_empty(shape))
    return _product(shape)


def _item_size(dtype: str) -> int:
    found = _RAW_TYPE.fullmatch(dtype)
    require(found, "a column's type is not allowed")
    assert found
    sized = found["number"] or found["text"]
    return int(sized[1:]) * (4 if sized[0] == "U" else 1) if sized else 8


def _array(reader: Reader, dtype: str, shape: list[Any], number: int) -> Any:
    content = reader.buffer(number, _count(reader, shape) * _item_size(dtype))
    numpy = library("numpy")
    # NumPy takes it for granted that a boolean is 0 or 1, and that a character is one.
    unit, most = {"b": ("u1", 1), "U": (dtype[0] + "u4", sys.maxunicode)}.get(dtype[1], (None, 0))
    if unit:
        require(numpy.frombuffer(content, unit).max(initial=0) <= most, "a column's value is not of its type")
    return numpy.frombuffer(content, dtype).reshape(shape)


def _objects(reader: Reader, shape: list[Any], tree: Any) -> Any:
    count, values = _count(reader, shape), cells.read(reader, tree)
    require(count == len(values), "a column's length does not match its shape")
    return objects_of(values).reshape(shape)


def objects_of(values: list[Any]) -> Any:
    """Unlike `numpy.array`, it leaves lists and arrays among the values whole."""
    array = library("numpy").empty(len(values), object)
    if set(map(type, values)) <= {str, float, type(None)}:
        array[:] = values
        return array
    for place, value in enumerate(values):
        array[place] = value
    return array


def _number(reader: Reader, dtype: str, value: Any) -> Any:
    is_number = _item_size(dtype) and dtype[1] in "biuf" and type(value) in (bool, int, float)
    require(is_number, "a number is not one")
    try:
        return library("numpy").dtype(dtype).type(value)
    except Unavailable:
        return value  # as plain data has it


def _scalar(reader: Reader, dtype: str, content: bytes) -> Any:
    require(_item_size(dtype) == len(content) and dtype[1] in "cMm", "a scalar does not match its type")
    return library("numpy").frombuffer(content, dtype)[0]


def _masked(reader: Reader, data: Any, mask: Any) -> Any:
    values, missing = reader.node(data, ARRAYS), reader.node(mask, ARRAYS)
    require(values.shape == missing.shape and missing.dtype.kind == "b", "a mask does not match its array")
    return library("numpy.ma").MaskedArray(values, missing)


def read_column(reader: Reader, tree: Any, dtype_kinds: str) -> Any:
    """An array of one dimension, whose `dtype.kind` is among those given."""
    array = reader.node(tree, ARRAYS)
    require(array.ndim == 1 and array.dtype.kind in dtype_kinds, "a column has the wrong shape or type")
    return array


ARRAYS: dict[str, tuple[Any, ...]] = {"array": (_array, str, list, int), "objects": (_objects, list, tuple)}
KINDS: dict[str, tuple[Any, ...]] = {
    **ARRAYS,
    "masked array": (_masked, tuple, tuple),
    "number": (_number, str, object),
    "scalar": (_scalar, str, bytes),
}
