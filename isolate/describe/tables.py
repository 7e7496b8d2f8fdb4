"""Reports as tables, for terminals and for notebooks."""

from __future__ import annotations

import html
import itertools
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from ..errors import printable

Rows = Sequence[Sequence[str]]

_GAP = "  "
_NARROWEST = 20
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


class Tabular:
    """A report that shows itself as a table. The first of its rows is the head."""

    __slots__ = ()

    def _rows(self) -> Rows:
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self._rows())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self._rows())


def as_text(rows: Rows) -> str:
    """The widest column is wrapped to fit the terminal."""
    cells = [[printable(cell).split("\n") for cell in row] for row in rows]
    widths = [max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)]
    excess = sum(widths) + len(_GAP) * (len(widths) - 1) - shutil.get_terminal_size((110, 24)).columns
    if excess > 0:
        widest = widths.index(max(widths))
        widths[widest] = max(widths[widest] - excess, _NARROWEST)
    lines = []
    for row in [cells[0], [["-" * width] for width in widths], *cells[1:]]:
        wrapped = [_wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
        for parts in itertools.zip_longest(*wrapped, fillvalue=""):
            lines.append(_GAP.join(map(str.ljust, parts, widths)).rstrip())
    return "\n".join(lines)


def _wrap(lines: list[str], width: int) -> list[str]:
    # A path or a hash stays whole, so that it can be copied.
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return [part for line in lines for part in textwrap.wrap(line, width, subsequent_indent=_GAP, **options)]


def as_html(rows: Rows) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-line"
        cells = (f'<{tag} style="{style}">{html.escape(printable(cell))}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"
