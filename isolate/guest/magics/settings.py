"""The magics at the top of most notebooks, and those that show their cell as markup."""

from __future__ import annotations

import importlib
import os
import re
import sys
import time
import types

from .. import display, evaluate
from .common import Call, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MARKUP = {"html": "text/html", "markdown": "text/markdown", "latex": "text/latex", "svg": "image/svg+xml"}


class Reloader:
    """`%autoreload`: before each cell, reload the code's own modules whose files have changed."""

    def __init__(self) -> None:
        self.is_on = False
        self._last_look = 0
        self._stamps: dict[str, tuple[int, int]] = {}

    def before_cell(self) -> None:
        if self.is_on:
            self.reload()

    def reload(self) -> None:
        standard, last_look, self._last_look = os.path.dirname(os.__file__), self._last_look, time.time_ns()
        for name, module in list(sys.modules.items()):
            path = vars(module).get("__file__") if type(module) is types.ModuleType else None
            if not isinstance(path, str) or not path.endswith(".py") or module.__name__ == "__main__":
                continue
            if path.startswith(standard) or "packages/" in path:
                continue
            try:
                status = os.stat(path)
                stamp = status.st_mtime_ns, status.st_size
                seen, self._stamps[name] = self._stamps.get(name), stamp
                # On first sight, its bytecode tells when it was imported. If not, our last look does.
                if (seen != stamp) if seen else stamp[0] > (_compiled_at(module) or last_look or stamp[0]):
                    _reload(module, path)
            except Exception as error:
                print(f"[autoreload of {name} failed: {type(error).__name__}: {error}]", file=sys.stderr)


def _compiled_at(module: types.ModuleType) -> int:
    try:
        return os.stat(vars(module).get("__cached__") or "").st_mtime_ns
    except OSError:
        return 0


def _reload(module: types.ModuleType, path: str) -> None:
    # From the source, since bytecode counts as current if the file changed within the same second.
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    importlib.invalidate_caches()
    before = dict(vars(module))
    exec(code, vars(module))
    for name, old in before.items():
        new = vars(module).get(name)
        if getattr(old, "__module__", None) == module.__name__ and _update(old, new):
            setattr(module, name, old)


def _update(old: Any, new: Any) -> bool:
    """Change a function or a class in place, for the sake of `from module import name`, and of instances."""
    try:
        if isinstance(old, types.FunctionType) and isinstance(new, types.FunctionType):
            for part in ("__code__", "__defaults__", "__kwdefaults__", "__doc__"):
                setattr(old, part, getattr(new, part))
            for old_cell, new_cell in zip(old.__closure__ or (), new.__closure__ or ()):
                if not isinstance(old_cell.cell_contents, type):  # which is what super() goes by
                    old_cell.cell_contents = new_cell.cell_contents
            return True
        if isinstance(old, type) and isinstance(new, type) and old.__bases__ == new.__bases__:
            for name, member in list(vars(new).items()):
                is_own = isinstance(member, (types.GetSetDescriptorType, types.MemberDescriptorType))
                if not is_own and not _update(vars(old).get(name), member):
                    setattr(old, name, member)
            return True
    except (AttributeError, TypeError, ValueError):
        pass  # such as an enum. Later imports get the new one
    return False


def _load_ext(call: Call) -> None:
    """The only extension is autoreload."""
    if call.words() != ["autoreload"]:
        raise UsageError(f"%{call.name}: the only extension here is autoreload. Import what you need.")


def _autoreload(call: Call) -> None:
    """Reload changed modules now; with 2 or 3, before each cell; with 0, no longer."""
    mode = "".join(call.words())
    if mode not in ("", "now", "0", "off", "2", "all", "3", "complete"):
        raise UsageError("%autoreload: here it takes 2 or 3 to turn it on, 0 to turn it off, or nothing.")
    if mode not in ("", "now"):
        call.shell.reloader.is_on = mode not in ("0", "off")
    if mode not in ("0", "off"):
        call.shell.reloader.reload()


def _matplotlib(call: Call) -> None:
    """Figures are always inline."""
    if call.words() not in ([], ["inline"]):
        print("Figures are always inline here.", file=sys.stderr)


def _config(call: Call) -> None:
    """InlineBackend.figure_format may be 'png', 'retina' or 'svg', and InlineBackend.rc is applied."""
    name, _, value = (part.strip() for part in call.line.partition("="))
    formats = re.findall(r"\b(png|retina|svg)\b", value)
    if name in ("InlineBackend.figure_format", "InlineBackend.figure_formats") and formats:
        display.collector.figure_format = formats[0]
    elif name == "InlineBackend.rc" and value:
        evaluate.standard("matplotlib").rcParams.update(call.evaluate(value))
    else:
        _without_effect(call)


def _without_effect(call: Call) -> None:
    """It has no effect here."""
    print(f"%{call.name} {call.line} has no effect here.", file=sys.stderr)


def _markup(call: Call) -> None:
    """Show the cell as an output of this type."""
    display.display({"text/plain": call.body, _MARKUP[call.name.lower()]: call.body}, raw=True)


LINE_MAGICS: dict[str, Callable[[Call], object]] = {
    **dict.fromkeys(("load_ext", "reload_ext"), _load_ext),
    **dict.fromkeys(("xmode", "precision", "pdb"), _without_effect),
    "autoreload": _autoreload,
    "matplotlib": _matplotlib,
    "config": _config,
}
CELL_MAGICS: dict[str, Callable[[Call], object]] = dict.fromkeys((*_MARKUP, "HTML"), _markup)
