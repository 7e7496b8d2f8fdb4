"""A manifest's scalars, as kubectl reads them. Unlike Compose's, they have no variables."""

from __future__ import annotations

import re

from ...formats.compose.nodes import Node
from ...formats.place import Place, UnreadableError

_TRUE, _FALSE = ("true", "yes", "y", "on"), ("false", "no", "n", "off")
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.ASCII)


def unrendered(place: Place | str) -> UnreadableError:
    return UnreadableError(
        place, "This is a template, not a manifest. Render it first: `helm template CHART | isolate audit -`."
    )


def text(node: Node) -> str:
    if not isinstance(node.value, str | None):
        raise UnreadableError(node.place, "Expected a single value here.")
    return node.value or ""


def setting(node: Node) -> str:
    """A value that a finding depends on."""
    if "{{" in (word := text(node)):
        raise unrendered(node.place)
    if "${" in word:
        raise UnreadableError(node.place, f"{word!r} has a variable. Fill it in first, as with envsubst.")
    return word


def flag(node: Node) -> bool | None:
    if not node:
        return None
    if (word := setting(node).lower()) not in (*_TRUE, *_FALSE):
        raise UnreadableError(node.place, f"Write true or false, not {text(node)!r}.")
    return word in _TRUE


def choice(node: Node, *words: str) -> str:
    if (word := setting(node)) not in words:
        raise UnreadableError(node.place, f"Write one of {', '.join(words)}, not {word!r}.")
    return word


def is_zero_id(node: Node) -> bool:
    """YAML also spells a number in octal, in hexadecimal or with a fraction."""
    word = setting(node).lower().replace("_", "")
    if not (digits := re.fullmatch(r"[+-]?(?:0[xob]([0-9a-f]+)|([0-9]+)(?:\.0*)?)", word)):
        raise UnreadableError(node.place, f"Write the user's id as a number, not {text(node)!r}.")
    return not (digits[1] or digits[2]).strip("0")


def is_positive(node: Node) -> bool:
    if not (amount := _QUANTITY.fullmatch(setting(node))):
        raise UnreadableError(node.place, f"Write a quantity such as 512Mi or 500m, not {text(node)!r}.")
    return float(amount[1]) > 0
