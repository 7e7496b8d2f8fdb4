"""Plotly and Altair charts as specifications, each with words that tell a model what was drawn; and the top
of a frame as a table of data."""

from __future__ import annotations

import sys

from ..shared import outputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_MOST_PARTS, _MOST_VALUES = 12, 12
_MOST_ROWS, _MOST_COLUMNS, _LONGEST_CELL = 100, 50, 1000
_PLOTLY_ARRAYS = ("x", "y", "z", "labels", "values", "locations", "lat", "lon", "r", "theta", "close")


def _is_a(value: object, library: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(library) for kind in type(value).__mro__)


def forms(value: Any) -> list[tuple[str, Any]]:
    """Empty unless it is a chart. One that cannot be drawn raises its library's error."""
    if _is_a(value, "plotly", "BaseFigure"):
        specification = sys.modules["json"].loads(value.to_json())
        return [("text/plain", "\n".join(_plotly_lines(value))), (outputs.PLOTLY_TYPE, specification)]
    if _is_a(value, "altair", "TopLevelMixin"):
        specification = value.to_dict()
        views = list(_views(specification, {}, specification.get("datasets", {})))
        text = "\n".join([_heading("Altair", specification.get("title")), *_first(views)])
        version = specification.get("$schema", "").rpartition("/v")[2][:1]
        kind = next(
            (kind for kind in outputs.VEGA_LITE_TYPES if version in kind), outputs.VEGA_LITE_TYPES[-1]
        )
        return [("text/plain", text), (kind, specification)]
    return []


def _heading(library: str, title: Any) -> str:
    title = title.get("text") if isinstance(title, dict) else title
    return f"{library} chart {title!r}:" if title else f"{library} chart:"


def _first(parts: list[str]) -> list[str]:
    more = [f"and {len(parts) - _MOST_PARTS} more"] * (len(parts) > _MOST_PARTS)
    return [f"- {part}" for part in (*parts[:_MOST_PARTS], *more)]


def _plotly_lines(figure: Any) -> list[str]:
    traces = []
    for trace in figure.data:
        words = [trace.type + (f" {trace.name!r}" if trace.name else "")]
        for name in _PLOTLY_ARRAYS:
            if name in trace and hasattr(trace[name], "__len__"):
                axis = f"{name}axis"
                title = figure.layout[axis].title.text if axis in figure.layout else None
                words.append(f"{name}{f' ({title})' if title else ''}: {_summary(trace[name])}")
        traces.append("; ".join(words))
    return [_heading("Plotly", figure.layout.title.text), *_first(traces)]


def _views(view: dict[str, Any], outer: dict[str, Any], datasets: dict[str, Any]) -> Iterator[str]:
    """One line for each mark. Layers and panels inherit their data and encoding."""
    encoding = {**outer.get("encoding", {}), **view.get("encoding", {})}
    data = view.get("data") or outer.get("data") or {}
    if mark := view.get("mark"):
        rows = data.get("values") or datasets.get(data.get("name", ""))
        rows = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
        words = [mark["type"] if isinstance(mark, dict) else mark]
        for channel, use in encoding.items():
            if isinstance(use, dict) and channel != "tooltip" and ("field" in use or "aggregate" in use):
                field = use.get("field", "")
                label = f"{use['aggregate']} of {field or 'rows'}" if "aggregate" in use else field
                values = [row[field] for row in rows if isinstance(field, str) and field in row]
                is_raw = values and "aggregate" not in use and "transform" not in {**outer, **view}
                words.append(f"{channel} ({label})" + (f": {_summary(values)}" if is_raw else ""))
        yield "; ".join(words)
    inner = [each for key in ("layer", "hconcat", "vconcat", "concat") for each in view.get(key, ())]
    for each in (*inner, *filter(None, [view.get("spec")])):
        yield from _views(each, {**outer, **view, "encoding": encoding, "data": data}, datasets)


def _summary(values: Any) -> str:
    if len(shape := getattr(values, "shape", ())) > 1:
        return " by ".join(map(str, shape)) + " values"
    if len(values) <= _MOST_VALUES:
        return ", ".join(map(_short, values))
    try:
        known = [value for value in values if value is not None and value == value]
        if known and isinstance(known[0], str) and len(kinds := dict.fromkeys(known)) <= _MOST_VALUES:
            return f"{len(values)} values among {', '.join(map(_short, kinds))}"
        return f"{len(values)} values from {_short(min(known))} to {_short(max(known))}"
    except (TypeError, ValueError):
        return f"{len(values)} values"


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:40]


def table(frame: Any) -> dict[str, Any] | None:
    """None unless it is a frame of pandas or Polars. The shape is Frictionless's, as in Jupyter."""
    if _is_a(frame, "pandas", "DataFrame"):
        top, index = frame.iloc[:_MOST_ROWS, :_MOST_COLUMNS], frame.index
        is_plain = _is_a(index, "pandas", "RangeIndex") and index.name is None and index.start == 0
        levels = [] if is_plain else [top.index.get_level_values(at) for at in range(index.nlevels)]
        series = [*levels, *(top.iloc[:, at] for at in range(top.shape[1]))]
        names = [*(level.name or "index" for level in levels), *top.columns]
        columns = [[_cell(each) for each in one.tolist()] for one in series]
    elif _is_a(frame, "polars", "DataFrame"):
        series = frame.head(_MOST_ROWS).get_columns()[:_MOST_COLUMNS]
        names, columns = [one.name for one in series], [list(map(_cell, one.to_list())) for one in series]
    else:
        return None
    fields: dict[str, str] = {}
    for name, one in zip(names, series):
        name = " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)
        while name in fields:
            name += "_"
        fields[name] = _field_type(one.dtype)
    return {
        "schema": {"fields": [{"name": name, "type": kind} for name, kind in fields.items()]},
        "data": [dict(zip(fields, row)) for row in zip(*columns)],
        "total_rows": frame.shape[0],
        "total_columns": frame.shape[1],
    }


def _field_type(dtype: Any) -> str:
    name = str(dtype).lower()
    for start, kind in (("bool", "boolean"), ("float", "number"), ("datetime", "datetime"), ("date", "date")):
        if name.startswith(start):
            return kind
    return "integer" if name.lstrip("u").startswith("int") and not name.startswith("interval") else "string"


def _cell(value: Any) -> object:
    """Strict JSON."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, float):
        return value if value - value == 0 else None if value != value else str(value)
    if isinstance(value, int):
        return value
    return (value.isoformat() if hasattr(value, "isoformat") else str(value))[:_LONGEST_CELL]
