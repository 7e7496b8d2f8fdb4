"""What E2B adds to a Python cell's outputs: which is the main one, a frame's data, and a figure's chart.

They go ahead of the output that they describe, in a JSON output of their own.
"""

from __future__ import annotations

import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_VALUES = 200_000


def install(display: Any, key: str) -> None:
    collector = display.__globals__["collector"]
    add = collector.add

    def add_with_extras(value: object, *, raw: bool = False, is_last: bool = False) -> None:
        try:
            extras = {} if raw else _extras(value)
        except Exception:
            extras = {}  # its usual forms are still shown
        # Apart, since the extras are dropped if they are too large.
        for preface in filter(None, [{"is_main_result": True} if is_last else None, extras]):
            add({"application/json": {key: preface}}, raw=True)
        add(value, raw=raw, is_last=is_last)

    def show_what_is_saved(module: Any) -> None:
        save = module.Image.save

        def save_and_show(image: object, fp: object, *arguments: object, **options: object) -> None:
            save(image, fp, *arguments, **options)
            if isinstance(fp, str) and sys._getframe(1).f_globals.get("__name__") == "__main__":
                collector.add(image)

        module.Image.save = save_and_show

    collector.add = add_with_extras
    hooks = sys.modules[f"{display.__globals__['__package__']}.import_hooks"]
    hooks.install({"PIL.Image": show_what_is_saved})


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _extras(value: Any) -> dict[str, Any]:
    if isinstance(value, (list, dict)) and len(value) <= _MOST_VALUES:
        json = __import__("json")
        return {"json": json.loads(json.dumps(value, allow_nan=False, default=lambda each: each.tolist()))}
    if _is_a(value, "pandas", "DataFrame") and value.size <= _MOST_VALUES:
        columns = value.to_dict(orient="list").items()
        return {"data": {str(name): list(map(_plain, column)) for name, column in columns}}
    if _is_a(value, "matplotlib.figure", "Figure") and value.axes:
        charts = [_chart(axes) for axes in value.axes]
        if len(charts) == 1:
            return {"chart": charts[0]}
        title = value._suptitle and value._suptitle.get_text()
        return {"chart": {"type": "superchart", "title": title, "elements": charts}}
    return {}


def _plain(value: Any) -> object:
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    value = value.item() if _is_a(value, "numpy", "generic") else value
    if isinstance(value, float):
        return float(value) if value - value == 0 else None
    return value if isinstance(value, (int, str)) else str(value)


def _chart(axes: Any) -> dict[str, Any]:
    chart: dict[str, Any] = {"title": axes.get_title() or None}
    wedges = [patch for patch in axes.patches if _is_a(patch, "matplotlib.patches", "Wedge")]
    if wedges:
        return {**chart, "type": "pie", "elements": list(map(_slice, wedges))}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        label = axis.get_label_text()
        unit = re.search(r"[(\[]([^()\[\]]*)[)\]]\s*$", label)
        chart.update({f"{name}_label": label or None, f"{name}_unit": unit and unit[1]})
    bars = [each for each in axes.containers if _is_a(each, "matplotlib.container", "BarContainer")]
    dots = [each for each in axes.collections if _is_a(each, "matplotlib.collections", "PathCollection")]
    lines = [line for line in axes.lines if len(line.get_xydata())]
    if bars:
        return {**chart, "type": "bar", "elements": _bars(axes, bars)}
    if boxes := _boxes(axes):
        return {**chart, "type": "box_and_whisker", "elements": boxes}
    if dots:
        series = [(each.get_label(), each.get_offsets()) for each in dots]
        return {**chart, "type": "scatter", **_points(axes, series, "Group")}
    if lines:
        series = [(line.get_label(), line.get_xydata()) for line in lines]
        return {**chart, "type": "line", **_points(axes, series, "Line")}
    return {"type": "unknown", "title": chart["title"], "elements": []}


def _slice(wedge: Any) -> dict[str, Any]:
    angle = round(abs(float(wedge.theta2 - wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def _named(label: str | None, fallback: str) -> str:
    """Matplotlib's own names begin with an underscore."""
    return label if label and not label.startswith("_") else fallback


def _tick_labels(axis: Any) -> list[str]:
    return [label.get_text() for label in axis.get_ticklabels()]


def _label_at(axis: Any, position: float) -> str:
    distances = [abs(tick - position) for tick in axis.get_ticklocs()]
    near = [pair for pair in zip(distances, _tick_labels(axis)) if pair[0] < 0.5]
    return min(near)[1] if near else f"{position:g}"


def _bars(axes: Any, groups: list[Any]) -> list[dict[str, Any]]:
    elements = []
    for index, group in enumerate(groups):
        for bar in group:
            if group.orientation == "horizontal":
                label, value = _label_at(axes.yaxis, bar.get_y() + bar.get_height() / 2), bar.get_width()
            else:
                label, value = _label_at(axes.xaxis, bar.get_x() + bar.get_width() / 2), bar.get_height()
            name = _named(group.get_label(), f"Group {index}")
            elements.append({"label": label, "group": name, "value": _plain(value)})
    return elements


def _boxes(axes: Any) -> list[dict[str, Any]]:
    """Matplotlib keeps no record of a box plot, so it is told by the shapes that it is drawn with."""
    shapes = [line.get_xydata() for line in axes.lines]
    patches = [patch for patch in axes.patches if _is_a(patch, "matplotlib.patches", "PathPatch")]
    outlines = [
        each for each in (*shapes, *(patch.get_path().vertices for patch in patches)) if len(each) in (5, 6)
    ]
    for across, along, axis in ((0, 1, axes.xaxis), (1, 0, axes.yaxis)):
        boxes = []
        for outline in outlines:
            left, right = outline[:, across].min(), outline[:, across].max()
            own = [
                each for each in shapes if len(each) and abs(each[:, across].mean() * 2 - left - right) < 1e-9
            ]
            pairs = [each for each in own if len(each) == 2]
            whiskers = [each[:, along] for each in pairs if each[0, across] == each[1, across]][:2]
            medians = [each[0, along] for each in pairs if sorted(each[:, across]) == [left, right]]
            if left == right or len(whiskers) < 2 or not medians:
                continue
            low, high = min(map(min, whiskers)), max(map(max, whiskers))
            values = (low, outline[:, along].min(), medians[0], outline[:, along].max(), high)
            box = dict(zip(("min", "first_quartile", "median", "third_quartile", "max"), map(_plain, values)))
            box["outliers"] = [float(x) for each in own for x in each[:, along] if not low <= x <= high]
            boxes.append({"label": _label_at(axis, (left + right) / 2), **box})
        if boxes:
            return boxes
    return []


def _scale(axis: Any) -> str:
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__
    return "datetime" if "Date" in kind else "categorical" if "Category" in kind else str(axis.get_scale())


def _values(axis: Any, numbers: Any) -> list[object]:
    scale = _scale(axis)
    if scale == "datetime":
        return [_plain(sys.modules["matplotlib.dates"].num2date(x)) if x == x else None for x in numbers]
    if scale == "categorical":
        return [_label_at(axis, number) for number in numbers]
    return [_plain(number * 1.0) for number in numbers]


def _points(axes: Any, series: list[tuple[str, Any]], noun: str) -> dict[str, Any]:
    if sum(len(points) for _, points in series) > _MOST_VALUES:
        raise ValueError("too many points")
    chart: dict[str, Any] = {"elements": []}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"], chart[f"{name}_tick_labels"] = _scale(axis), _tick_labels(axis)
        chart[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
    for index, (label, points) in enumerate(series):
        pairs = zip(_values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]))
        chart["elements"].append(
            {"label": _named(label, f"{noun} {index}"), "points": list(map(list, pairs))}
        )
    return chart
