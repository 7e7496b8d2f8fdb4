"""Rich output: `display()`, the last expression, and figures. It imports no library that the code has not."""

from __future__ import annotations

import _io
import builtins
import sys

from ..shared import outputs, plain
from . import charts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from ..shared.messages import PythonReply

_CUT = "\n[...]\n"
# Kept for the last expression, however much was displayed before it.
_RESERVE = 1024
# Of the room that is left, a frame's table of data may take this much.
_SHARE_FOR_A_TABLE = 0.125
_SIMPLE_TYPES = frozenset((bool, int, float, str, bytes, list, tuple, dict))
_METHODS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
}


class OutputCollector:
    """The outputs of the running call, within its limit."""

    def __init__(self) -> None:
        self.limit = 0
        self.figure_format = "png"
        # Sends an encoded output at once, and says whether it could. The others go with the call's reply.
        self.send: Callable[[bytes], bool] | None = None
        self._outputs: list[dict[str, Any]] = []
        self._used = 0
        self._truncated = False
        self._figures_shown: list[object] = []

    def add(self, value: object, *, raw: bool = False, is_last: bool = False) -> None:
        limit = self.limit if is_last else self.limit - _RESERVE
        if limit - self._used <= outputs.ENTRY_COST + 2 * len(_CUT):
            self._truncated = True
            return
        output: dict[str, Any] = {}
        has_image = False
        for mime_type, data in _raw_forms(value) if raw else self._forms(value):
            is_image = mime_type in outputs.IMAGE_SIGNATURES
            if mime_type in output or (is_image and has_image):
                continue
            data = _normalised(data() if callable(data) else data, is_image)
            if mime_type == "text/plain" and type(data) is str:
                whole, data = data, clip(data, limit - self._used - outputs.ENTRY_COST)
                self._truncated |= data != whole
            cost = outputs.cost(mime_type, data)
            if cost is None:
                continue
            if self._used + cost > limit:
                self._truncated = True
                continue
            self._used += cost
            output[mime_type] = data
            has_image |= is_image
        if output and not raw and type(value) not in _SIMPLE_TYPES:
            self._add_table(value, output, limit)
        if output and (is_last or self._outputs or not (self.send and self.send(plain.encode(output)))):
            self._outputs.append(output)

    def _add_table(self, value: object, output: dict[str, Any], limit: int) -> None:
        """It is an extra, so it gives up rows to leave room for later outputs."""
        try:
            table = charts.table(value) if outputs.TABLE_TYPE not in output else None
        except Exception:
            return  # its text is still shown
        while table and (cost := outputs.cost(outputs.TABLE_TYPE, table)):
            if cost <= (limit - self._used) * _SHARE_FOR_A_TABLE:
                self._used += cost
                output[outputs.TABLE_TYPE] = table
                return
            if not table["data"]:
                return
            del table["data"][len(table["data"]) // 2 :]

    def show_figures(self) -> None:
        """Display every open figure that has not been, and close them all, as a notebook does."""
        for figure in _close_figures():
            if figure not in self._figures_shown and len(figure.get_children()) > 1:  # not just its patch
                self.add(figure)

    def salvage_figures(self, draw: bool) -> None:
        """The same for a cell that failed, whose own error is the one to report."""
        try:
            if draw:
                self.show_figures()
            else:
                _close_figures()
        except Exception:
            pass

    def take(self, reply: PythonReply) -> PythonReply:
        """Move the outputs into a call's reply."""
        if self._outputs:
            reply["outputs"] = self._outputs
        if self._truncated:
            reply["truncated"] = True
        self._outputs, self._used, self._truncated, self._figures_shown = [], 0, False, []
        return reply

    def _forms(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Each MIME type with its data, or with a function that makes it."""
        if type(value) not in _SIMPLE_TYPES and (chart := charts.forms(value)):
            yield from chart
            return
        try:
            text = repr(value)
        except Exception as error:
            text = f"<{type(value).__name__}: repr raised {type(error).__name__}>"
            if type(value) is int:  # Python refuses to spell one of thousands of digits
                text = f"<int of {value.bit_length()} bits>"
        yield "text/plain", text
        if type(value) in _SIMPLE_TYPES:
            return
        if _is_figure(value):
            self._figures_shown.append(value)
            image = _io.BytesIO()
            dots = {"dpi": 2 * value.dpi} if self.figure_format == "retina" else {}
            value.savefig(image, format="png", bbox_inches="tight", **dots)
            yield "image/png", image.getvalue()
            if self.figure_format == "svg":  # as well, since a model can only look at the PNG
                image = _io.BytesIO()
                value.savefig(image, format="svg", bbox_inches="tight")
                yield "image/svg+xml", image.getvalue().decode()
            return
        bundle = _ask(value, "_repr_mimebundle_", include=None, exclude=None)
        if isinstance(bundle, dict):
            yield from _raw_forms(bundle)
        for mime_type, method in _METHODS.items():
            yield mime_type, lambda method=method: _ask(value, method)


def _is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def _raw_forms(bundle: object) -> list[tuple[str, Any]]:
    if not isinstance(bundle, dict):
        raise TypeError(f"display(raw=True) takes a dict from MIME type to data, not {type(bundle).__name__}")
    return [(key, data) for key, data in bundle.items() if type(key) is str and not callable(data)]


def _ask(value: object, method: str, **arguments: object) -> object:
    # Looked up on the type, or a class would be asked for its instances' form, and a mock for everything.
    if not hasattr(type(value), method):
        return None
    try:
        answer = getattr(value, method)(**arguments)
    except Exception:
        return None  # its text is still shown
    return answer[0] if isinstance(answer, tuple) and answer else answer  # the second item is metadata


def _normalised(data: object, is_image: bool) -> object:
    if isinstance(data, (dict, list)):
        try:
            return plain.decode(plain.encode(data))  # a copy, since the code may go on to change it
        except plain.NotPlain:
            return None
    if not isinstance(data, str):
        return bytes(data) if isinstance(data, (bytes, bytearray)) else data
    if not is_image:
        return str.__str__(data)
    import binascii

    try:
        return binascii.a2b_base64(data)
    except ValueError:
        return None


def clip(text: str, limit: int) -> str:
    data = text.encode("utf-8", "surrogatepass")  # as it will travel
    if len(data) <= limit:
        return text
    half = max(1, (limit - len(_CUT)) // 2)
    return data[:half].decode("utf-8", "ignore") + _CUT + data[-half:].decode("utf-8", "ignore")


collector = OutputCollector()


def display(*values: object, raw: bool = False, **options: object) -> None:
    """Add each value to the call's outputs. With `raw`, each is a dict from MIME type to data."""
    for value in values:
        collector.add(value, raw=raw)


def _close_figures() -> list[Any]:
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    if registry is None:
        return []
    figures = [manager.canvas.figure for _, manager in sorted(registry.figs.items())]
    registry.destroy_all()
    return figures


def _show_self(self: object, *arguments: object, **options: object) -> None:
    collector.add(self)


def _show_plotly(fig: object, *arguments: object, **options: object) -> None:
    collector.add(__import__("plotly.graph_objects").graph_objects.Figure(fig) if type(fig) is dict else fig)


def _adapt_altair(module: Any) -> None:
    module.TopLevelMixin.show = module.TopLevelMixin.display = _show_self


def _show_figures(*arguments: object, **options: object) -> None:
    collector.show_figures()


# How each library is told to show things here, where there is no window to open. MPLBACKEND would not do:
# child processes inherit it, and `use("Agg")` overrides it.
ADAPTATIONS: dict[str, Callable[[Any], None]] = {
    "matplotlib.pyplot": lambda module: setattr(module, "show", _show_figures),
    "matplotlib.figure": lambda module: setattr(module.Figure, "show", _show_self),
    "PIL.Image": lambda module: setattr(module.Image, "show", _show_self),
    "plotly.basedatatypes": lambda module: setattr(module.BaseFigure, "show", _show_self),
    "plotly.io._renderers": lambda module: setattr(module, "show", _show_plotly),
    **{f"altair.vegalite.v{version}.api": _adapt_altair for version in "456"},
    "IPython.display": lambda module: setattr(module, "display", display),
}


def install() -> None:
    vars(builtins)["display"] = display
