"""A chart's specification, cut down to what can run nothing and load nothing in a notebook's page.

The page's own Plotly or Vega draws it. Both have settings that name a URL, and Vega has a language of
expressions, which it also builds from other settings' text. A chart that needs any of that is not drawn.
"""

from __future__ import annotations

import math
import re
from typing import Any

from ..shared.outputs import PLOTLY_TYPE, VEGA_LITE_TYPES

# The newest that every JupyterLab 4 draws.
_VEGA_LITE = "application/vnd.vegalite.v5+json"
_DEEPEST = 40
_KEY = re.compile(r"(?!__proto__$|constructor$|prototype$)[A-Za-z_][\w-]*", re.ASCII)
# A style can load a file, and a backslash can spell that in another way, or make a link in a formula.
_LOADS = re.compile(r"url\s*\(|\\", re.IGNORECASE)

_TRACES = {
    *("bar", "barpolar", "box", "candlestick", "contour", "funnel", "funnelarea", "heatmap", "histogram"),
    *("histogram2d", "histogram2dcontour", "icicle", "indicator", "mesh3d", "ohlc", "parcats", "parcoords"),
    *("pie", "sankey", "scatter", "scatter3d", "scattergl", "scatterpolar", "scatterternary", "splom"),
    *("sunburst", "surface", "table", "treemap", "violin", "waterfall"),
}
# Buttons and sliders can change any other setting.
_PLOTLY_REFUSED = re.compile(r"(images|updatemenus|sliders|geo|map|mapbox|geojson)\d*")
_OPENS_A_TAG = re.compile(r"<(?!/?(b|i|em|sub|sup|extra|br ?/?)>)")

_VEGA_REFUSED = re.compile(
    r"(?i:.*expr|.*url|href|signal)|calculate|filter|test|params?|selection|sequence|cursor"
)
_VEGA_LABELS = ("title", "subtitle", "text", "description", "field")
_COLOUR = re.compile(r"(rgb|hsl)a?\([\d\s.,%]*\)")


class Unsafe(Exception):
    """Its text says why the chart is not drawn."""


def inert(mime_type: str, specification: object) -> tuple[str, dict[str, Any]]:
    """The type and the data to give a notebook."""
    if not isinstance(specification, dict):
        raise Unsafe("it is malformed")
    if mime_type == PLOTLY_TYPE:
        return PLOTLY_TYPE, _plotly(specification)
    assert mime_type in VEGA_LITE_TYPES
    rest = {key: value for key, value in specification.items() if key not in ("$schema", "usermeta")}
    return _VEGA_LITE, _vega(rest, "", 0)


def _scalar(value: object, depth: int) -> Any:
    if isinstance(value, str):
        if _LOADS.search(value):
            raise Unsafe("its text has a backslash or 'url(', which could load a file")
        return value.encode(errors="replace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if depth >= _DEEPEST or not (value is None or (isinstance(value, int) and abs(value) < 2**1000)):
        raise Unsafe("it is malformed")
    return value


def _check_key(key: str, refused: re.Pattern[str]) -> None:
    if not _KEY.fullmatch(key) or refused.fullmatch(key):
        raise Unsafe(f"its setting {key[:40]!r} could run a script or load a URL")


def _plotly(figure: dict[str, Any]) -> dict[str, Any]:
    traces, layout = figure.get("data", []), figure.get("layout", {})
    if not isinstance(traces, list) or not all(isinstance(each, dict) for each in (layout, *traces)):
        raise Unsafe("it is malformed")
    for trace in traces:
        if (kind := str(trace.get("type", "scatter"))) not in _TRACES:
            raise Unsafe(f"a trace of type {kind[:40]!r} could load a URL")
    # A theme has settings for every kind of chart, maps included.
    theme, used = layout.get("template"), {trace.get("type", "scatter") for trace in traces}
    parts = [theme.get(name) if isinstance(theme, dict) else None for name in ("data", "layout")]
    of_traces, of_layout = (part.items() if isinstance(part, dict) else () for part in parts)
    theme = {
        "data": {kind: settings for kind, settings in of_traces if kind in used},
        "layout": {key: value for key, value in of_layout if not _PLOTLY_REFUSED.fullmatch(key)},
    }
    clean: dict[str, Any] = _plotly_part({"data": traces, "layout": {**layout, "template": theme}}, 0)
    return clean


def _plotly_part(value: object, depth: int) -> Any:
    if isinstance(value, dict) and depth < _DEEPEST:
        for key in value:
            _check_key(key, _PLOTLY_REFUSED)
        return {key: _plotly_part(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return [_plotly_part(item, depth + 1) for item in value]
    value = _scalar(value, depth)
    return _OPENS_A_TAG.sub("&lt;", value) if isinstance(value, str) else value


def _vega(value: object, key: str, depth: int) -> Any:
    """`key` is the setting that `value` belongs to."""
    if isinstance(value, dict) and depth < _DEEPEST:
        clean = {}
        for name, item in value.items():
            if name == "params" and isinstance(item, list) and all(map(_only_zooms, item)):
                continue  # `.interactive()`: the chart is the same, but stays still
            _check_key(name, _VEGA_REFUSED)
            is_data = key == "datasets" or (key, name) == ("data", "values")
            clean[name] = _rows(item) if is_data else _vega(item, name, depth + 1)
        return clean
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return [_vega(item, key, depth + 1) for item in value]
    value = _not_an_image(_scalar(value, depth))
    # Without these, text can neither leave a string in an expression nor call anything.
    forbidden = '"' if key in _VEGA_LABELS else "\"'()"
    if isinstance(value, str) and any(mark in value for mark in forbidden) and not _COLOUR.fullmatch(value):
        raise Unsafe(f"the quotes or brackets in its {key!r} could run a script")
    return value


def _only_zooms(parameter: object) -> bool:
    return isinstance(parameter, dict) and parameter.get("bind") == "scales"


def _rows(rows: object) -> list[dict[str, Any]]:
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise Unsafe("its data is not a list of rows")
    for name in {name for row in rows for name in row}:
        if _not_an_image(_scalar(name, 0)) != name or name == "__proto__":
            raise Unsafe("it is malformed")
    if any(isinstance(cell, dict | list | tuple) for row in rows for cell in row.values()):
        raise Unsafe("its data is nested")
    return [{name: _not_an_image(_scalar(cell, 0)) for name, cell in row.items()} for row in rows]


def _not_an_image(value: Any) -> Any:
    """A mark of that type loads a URL, and so does a tooltip's field of that name."""
    if value == "image":
        raise Unsafe("it names an 'image', which could load a URL")
    return value
