"""The kinds of value in a Compose file. What cannot be read is refused with its line."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from ..errors import PolicyError, suggest
from ..formats.compose.merging import long_form
from ..formats.compose.nodes import Node
from ..formats.place import UnreadableError
from ..policy.addresses import parse_host

_FLAGS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(("false", "no", "n", "off"), False)
_NUMBER = r"(?:\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = rf"({_NUMBER})({'|'.join(_SECONDS)})"


def refuse(node: Node, key: str, problem: str) -> NoReturn:
    raise UnreadableError(node.place, f"{key}: {problem}")


def note(node: Node, key: str, message: str) -> None:
    node.scope.notes.note(node.place, f"{key}: {message}")


@contextlib.contextmanager
def blaming(node: Node, key: str) -> Iterator[None]:
    """Give the line of the value that a setting came from."""
    try:
        yield
    except PolicyError as error:
        refuse(node, key, str(error))


def given(node: Node) -> dict[str, Node]:
    """The keys that say something, without the extensions."""
    return {
        key: child
        for key, child in node.mapping().items()
        if not key.startswith("x-") and child.value not in (None, "", [], {})
    }


def check_keys(node: Node, key: str, known: Collection[str]) -> None:
    for name, child in given(node).items():
        if name not in known:
            refuse(child, f"{key}.{name}", f"This is not supported, so leave it out. {suggest(name, known)}")


def choice(node: Node, key: str, choices: Collection[str], default: str = "") -> str:
    if (text := node.text() or default) and text not in choices:
        refuse(node, key, f"{text!r} is not supported. {suggest(text, choices)}")
    return text


def flag(node: Node, key: str, *, default: bool = False) -> bool:
    if (text := node.text().lower()) and text not in _FLAGS:
        refuse(node, key, f"Write true or false, not {node.text()!r}.")
    return _FLAGS.get(text, default)


def number(node: Node, key: str) -> float:
    """Zero if it is absent."""
    if not re.fullmatch(f"-?{_NUMBER}", text := node.text() or "0"):
        refuse(node, key, f"Write a number, not {text!r}.")
    return float(text)


def size(node: Node, key: str) -> int:
    """Bytes, or zero if it is absent. Every unit is a power of 1024."""
    found = re.fullmatch(rf"(-?{_NUMBER}) ?(?:([kmgtp])i?)?b?", (text := node.text() or "0").lower())
    if not found:
        refuse(node, key, f"Write a size such as 512m or 2gb, not {text!r}.")
    return int(float(found[1]) * 1024 ** " kmgtp".index(found[2] or " "))


def seconds(node: Node, key: str) -> float:
    """Zero if it is absent."""
    if not re.fullmatch(rf"0?|(?:{_SPAN})+", text := node.text()):
        refuse(node, key, f"Write a time such as 10s or 1m30s, not {text!r}.")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_SPAN, text))


def words(node: Node, key: str) -> tuple[str, ...] | None:
    """A command, which no shell reads. None if it is absent."""
    if not node:
        return None
    try:
        found = shlex.split(node.text()) if isinstance(node.value, str) else map(Node.text, node.sequence())
    except ValueError as error:
        refuse(node, key, f"{error}. Check the quotes, or write it as a list.")
    if "\0" in "".join(command := tuple(found)):
        refuse(node, key, "A command cannot hold a NUL character.")
    return command


def pairs(node: Node) -> dict[str, str | None]:
    """NAME=VALUE lines, or a mapping. A name alone takes its variable's value, and is None without one."""
    found = {}
    for name, value in long_form("args", node).mapping().items():
        name, equals, rest = value.holding(name).text().partition("=")
        found[name] = value.text() if value else rest if equals else value.scope.variables.get(name)
    return found


def variable(name: Node) -> str:
    """The value of the variable that this names, which has to be set."""
    return name.holding(f"${{{name.text()}?}}").text()


def host_name(node: Node, key: str, text: str) -> str:
    with contextlib.suppress(ValueError):
        if isinstance(name := parse_host(text), str):
            return name
    refuse(node, key, f"{text!r} cannot be a host's name. Use letters, digits, dots, - and _.")


def plain(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: plain(child) for key, child in node.value.items()}
    return list(map(plain, node.value)) if isinstance(node.value, list) else node.value
