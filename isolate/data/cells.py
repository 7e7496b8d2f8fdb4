"""A column of Python objects. Its text, which is most of such columns, travels as one run of UTF-8."""

from __future__ import annotations

from typing import Any

from ..shared import Violation
from .reader import Reader, require
from .writer import CELL_COST, COLUMN_COST, Writer

# A cell's mark says where its value is.
_TEXT, _NONE, _NAN, _OTHER = range(4)
_END = "\0"


def write(writer: Writer, cells: list[Any]) -> Any:
    writer.spend(COLUMN_COST + CELL_COST * len(cells))
    marks = bytes(
        [
            _TEXT if type(cell) is str and _END not in cell
            else _NONE if cell is None
            else _NAN if type(cell) is float and cell != cell
            else _OTHER
            for cell in cells
        ]
    )  # fmt: skip
    texts = [cell for cell, mark in zip(cells, marks) if mark == _TEXT] if any(marks) else cells
    writer.check(sum(map(len, texts)))  # before the join, since each cell may be the same long text
    content = _END.join(texts).encode("utf-8", "surrogatepass")
    writer.spend(_growth(content))
    text = writer.buffer(content)
    places = [place for place, mark in enumerate(marks) if mark == _OTHER] if _OTHER in marks else []
    kept, writer.keeps_scalars = writer.keeps_scalars, True
    others = writer.members([cells[place] for place in places], places)
    writer.keeps_scalars = kept
    return "cells", writer.buffer(marks), text, others


def _growth(content: bytes) -> int:
    """One wide character makes Python hold all of a text in four bytes a character."""
    return 0 if content.isascii() else 2 * len(content)


def read(reader: Reader, tree: Any) -> list[Any]:
    cells: list[Any] = reader.node(tree, {"cells": (_cells, int, int, list)})
    return cells


def _cells(reader: Reader, marks_at: int, text_at: int, others: list[Any]) -> list[Any]:
    marks = bytes(reader.buffer(marks_at))
    reader.spend(COLUMN_COST + CELL_COST * len(marks))
    counts = [marks.count(mark) for mark in (_TEXT, _NONE, _NAN, _OTHER)]
    require(sum(counts) == len(marks) and counts[_OTHER] == len(others), "a column's marks are wrong")
    content = bytes(reader.buffer(text_at))
    reader.spend(_growth(content))
    try:
        text = content.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise Violation("malformed data: a column's text is not UTF-8") from None
    require(text.count(_END) == max(counts[_TEXT] - 1, 0), "a column's length does not match its text")
    texts = text.split(_END) if counts[_TEXT] else []
    if len(texts) == len(marks):
        return texts
    nan = float("nan")
    takers = (iter(texts).__next__, lambda: None, lambda: nan, iter(reader.read(others)).__next__)
    return [takers[mark]() for mark in marks]
