"""The guest's output, made fit to show: it runs no script, loads nothing, and drives no terminal."""

from __future__ import annotations

import base64
import codecs
import functools
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..shared.outputs import IMAGE_SIGNATURES, PLOTLY_TYPE, VEGA_LITE_TYPES
from . import inert_charts

if TYPE_CHECKING:
    import nh3

_TAGS = {
    *("div", "span", "p", "br", "hr", "pre", "samp", "kbd", "sub", "sup", "mark", "del", "ins", "blockquote"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li", "dl", "dt", "dd", "details", "summary", "img"),
    *("table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td"),
}
# No class, id or data-*: JupyterLab runs commands for some. No link: its address could carry data out.
_ATTRIBUTES = {
    "*": {"style"},
    "th": {"colspan", "rowspan"},
    "td": {"colspan", "rowspan"},
    "img": {"src", "alt", "width", "height"},
}
_STYLES = {"color", "background-color", "font-weight", "font-style", "text-align"}
_EMBEDDED_IMAGE = re.compile(r"data:image/(png|jpeg|gif|svg\+xml);base64,[A-Za-z0-9+/=\s]*")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\n]+")

# An HTML parser takes quadratic time over deep nesting, and over many attributes.
_LONGEST_HTML, _MOST_TAGS = 256 * 1024, 20_000
# It also copies each unclosed one of these into every later block, which takes quadratic memory.
_FORMATTING = re.compile(r"<(/?)(a|b|big|code|em|font|i|nobr|s|small|strike|strong|tt|u)(?=[\s/>])", re.I)
_BOLD, _ITALIC = 'span style="font-weight:bold"', 'span style="font-style:italic"'
_PLAINER = {"b": _BOLD, "strong": _BOLD, "i": _ITALIC, "em": _ITALIC, "code": "samp", "tt": "samp"}

_CHART_TYPES = (PLOTLY_TYPE, *VEGA_LITE_TYPES)
_ONLY_IN_A_CELL = "[A Result does not draw a chart. A cell under %%isolate does.]"

_LONGEST_TEXT = 100_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNFINISHED_COLOUR = re.compile(r"\x1b(\[[0-9;]{0,40})?\Z")
_CONTROL = re.compile(
    r"\x1b(?!\[[0-9;]*m)|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f\ud800-\udfff]"
    r"|[\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]"  # these reorder text, or hide it
)


def safe_text(text: str) -> str:
    """Escape the control characters, but for colours and what a progress bar needs."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class SafeStream:
    """`safe_text` for bytes that come in pieces, which may end within a character or a colour."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""

    def take(self, data: bytes) -> bytes:
        """No data means that the stream is over."""
        text = self._held + self._decoder.decode(data, final=not data)
        unfinished = _UNFINISHED_COLOUR.search(text) if data else None
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return safe_text(text[:end]).encode()


def safe_bundles(outputs: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return list(map(SafeBundles().of, outputs))


class SafeBundles:
    """For one call's outputs, which share a limit on HTML."""

    def __init__(self) -> None:
        self._characters, self._tags = _LONGEST_HTML, _MOST_TAGS

    def of(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """Its text, and at most one richer form: an image, an inert chart, or inert HTML."""
        forms = {mime_type: data for mime_type, data in output.items() if isinstance(data, str)}
        source = forms.get("text/markdown") or forms.get("text/latex") or forms.get("text/plain", "")
        bundle: dict[str, Any] = {"text/plain": safe_text(source)}
        markup = forms.get("text/html", "")
        image = next((kind for kind in IMAGE_SIGNATURES if _BASE64.fullmatch(forms.get(kind, ""))), None)
        if image:
            bundle[image] = forms[image]
        elif chart := next((kind for kind in _CHART_TYPES if kind in output), None):
            try:
                bundle.update([inert_charts.inert(chart, output[chart])])
            except inert_charts.Unsafe as reason:
                bundle["text/plain"] += safe_text(f"\n[The chart is not drawn here: {reason}.]")
        elif "image/svg+xml" in forms:
            # As an image, an SVG can run and load nothing.
            encoded = base64.b64encode(forms["image/svg+xml"].encode(errors="replace")).decode()
            bundle["text/html"] = _image("image/svg+xml", encoded)
        elif markup and len(markup) <= self._characters and markup.count("<") <= self._tags:
            self._characters -= len(markup)
            self._tags -= markup.count("<")
            bundle["text/html"] = _sanitised(markup)
        return bundle


def page(events: Sequence[tuple[str, Any]], ending: str) -> str:
    """One call's result as HTML."""
    parts = []
    bundles = iter(safe_bundles(data for event, data in events if event == "output"))
    for event, data in events:
        if event != "output":
            parts.append(_block(data, "255, 165, 0" if event == "stderr" else None))
            continue
        bundle = next(bundles)
        if not bundle.keys().isdisjoint(_CHART_TYPES):
            bundle["text/plain"] += f"\n{_ONLY_IN_A_CELL}"
        images = (_image(kind, bundle[kind]) for kind in IMAGE_SIGNATURES if kind in bundle)
        parts.append(next(images, None) or bundle.get("text/html") or _block(bundle["text/plain"]))
    return "".join([*parts, _block(ending, "255, 0, 0")])


def _block(text: str, tint: str | None = None) -> str:
    if not text:
        return ""
    if len(text) > _LONGEST_TEXT:
        half = _LONGEST_TEXT // 2
        text = f"{text[:half]}\n[... cut from {len(text)} characters ...]\n{text[-half:]}"
    style = f' style="background-color: rgba({tint}, 0.15)"' if tint else ""
    return f"<pre{style}>{html.escape(_COLOUR.sub('', safe_text(text)))}</pre>"


def _image(mime_type: str, encoded: str) -> str:
    return f'<div><img src="data:{mime_type};base64,{encoded}"></div>'


def _sanitised(markup: str) -> str:
    def plainer(match: re.Match[str]) -> str:
        return f"<{match[1]}{_PLAINER.get(match[2].lower(), 'span')}"

    clean = _cleaner().clean(_FORMATTING.sub(plainer, markup.encode(errors="replace").decode()))
    # MathJax would make markup, links included, of the text between two dollar signs.
    return f'<div class="mathjax_ignore tex2jax_ignore">{clean}</div>'


@functools.cache
def _cleaner() -> nh3.Cleaner:
    import nh3

    def only_embedded(tag: str, attribute: str, value: str) -> str | None:
        return value if attribute != "src" or _EMBEDDED_IMAGE.fullmatch(value) else None

    return nh3.Cleaner(
        tags=_TAGS,
        attributes=_ATTRIBUTES,
        attribute_filter=only_embedded,
        url_schemes={"data"},
        filter_style_properties=_STYLES,
    )
