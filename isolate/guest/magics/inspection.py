"""`name?`, and the magics that list or remove variables."""

from __future__ import annotations

import builtins
import fnmatch
import reprlib

from .. import evaluate
from .common import Call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def _pinfo(call: Call) -> None:
    """Describe an object, as `name?` does. `name??` adds its source, and `*` searches for names."""
    name = call.line.strip()
    if name.startswith("%"):
        print(call.shell.find(name).__doc__)
        return
    if "*" in name:
        owner, dot, pattern = name.rpartition(".")
        names = dir(call.evaluate(owner)) if owner else [*call.namespace, *vars(builtins)]
        print("\n".join(owner + dot + found for found in sorted(fnmatch.filter(names, pattern))))
        return
    try:
        value = call.evaluate(name)
    except (NameError, AttributeError):
        print(f"Object `{name}` not found.")
        return
    inspect = evaluate.standard("inspect")
    evaluate.publish_sources()
    fields: dict[str, Callable[[], object]] = {
        "Signature": lambda: f"{name}{inspect.signature(value)}",
        "Type": lambda: type(value).__name__,
        "String form": lambda: None if callable(value) else reprlib.repr(value),
        "Length": lambda: len(value),
        "File": lambda: inspect.getfile(value),
        "Source": lambda: f"\n{inspect.getsource(value).rstrip()}" if call.name == "pinfo2" else None,
        "Docstring": lambda: f"\n{inspect.getdoc(value) or '<no docstring>'}",
    }
    for title, find in fields.items():
        try:
            text = find()
        except (TypeError, ValueError, OSError):
            continue  # it has none
        if text is not None:
            print(f"{title}: {text}".replace(": \n", ":\n", 1))
            if title == "Source":
                return


def _who_ls(call: Call) -> list[str]:
    """Give the names of the variables, or of those of the types named."""
    kinds = call.words()
    names = (name for name in call.namespace if not name.startswith("_"))
    return sorted(name for name in names if not kinds or type(call.namespace[name]).__name__ in kinds)


def _who(call: Call) -> None:
    """List the variables."""
    print("\t".join(_who_ls(call)) or "Interactive namespace is empty.")


def _whos(call: Call) -> None:
    """List the variables, each with its type and its shape or value."""
    rows = [("Variable", "Type", "Data/Info")]
    for name in _who_ls(call):
        value = call.namespace[name]
        shape = getattr(value, "shape", None)
        about = f"shape {shape}" if isinstance(shape, tuple) and shape else reprlib.repr(value)
        rows.append((name, type(value).__name__, about))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    for name, kind, about in rows:
        print(name.ljust(widths[0]), kind.ljust(widths[1]), about, sep="   ")


def _reset(call: Call) -> None:
    """Remove the variables. Modules stay loaded, and the host's tools stay."""
    call.options("fs")
    for name, value in list(call.namespace.items()):
        is_tool = str(getattr(value, "__globals__", {}).get("__name__")).startswith("_isolate.")
        if not name.startswith("__") and (not is_tool or name == "display"):
            del call.namespace[name]


def _lsmagic(call: Call) -> None:
    """List the magics."""
    print(call.shell.listing())


LINE_MAGICS: dict[str, Callable[[Call], object]] = {
    "pinfo": _pinfo,
    "pinfo2": _pinfo,
    "who": _who,
    "who_ls": _who_ls,
    "whos": _whos,
    "reset": _reset,
    "lsmagic": _lsmagic,
}
CELL_MAGICS: dict[str, Callable[[Call], object]] = {}
