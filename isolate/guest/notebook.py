"""What makes a cell a notebook's: `_`, a closing `;`, and IPython's syntax where it is not Python."""

from __future__ import annotations

import _ast
import builtins

from ..shared import plain
from . import evaluate, late

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..shared.messages import CellAnswer, CellQuestion
    from .ordering import Order


class Notebook:
    def __init__(self, namespace: dict[str, Any], order: Order, wait: Callable[[Any], Any]) -> None:
        self.namespace = namespace
        self.order = order
        self.wait = wait
        # Whether the cell ends with a semicolon, which hides its last expression.
        self.is_quiet = False
        self._shell: Any = None  # a `magics.shell.Shell`, once a cell has needed it
        self._last: object = None

    def run(self, source: str, filename: str) -> object:
        if self._shell:
            self._shell.before_cell()
        value = evaluate.evaluate(source, filename, self.namespace, self.wait, self.parse)
        # As at Python's prompt, it is a builtin, so the code's own `_` wins. gettext may have put one there.
        if value is not None and not self.is_quiet and vars(builtins).get("_", self._last) is self._last:
            vars(builtins)["_"] = self._last = value
        return value

    def parse(self, source: str, filename: str, flags: int) -> Any:
        try:
            tree = evaluate.parse(source, filename, flags)
        except SyntaxError:
            if not (shell := self._load_shell()):
                raise
            tree = None
        if tree is None:  # out here, so that a new error is not chained to that one
            source = shell.translate(source, filename)
            tree = evaluate.parse(source, filename, flags)
        elif "get_ipython()." in source and (shell := self._load_shell()):
            shell.serve_export(source)
        self.is_quiet = ";" in source and _ends_in_semicolon(source, tree)
        return tree

    def ask(self, question: CellQuestion) -> CellAnswer:
        """Empty if the host cannot be asked, as from a forked child or between cells."""
        answer = self.order.ask(plain.encode(question))
        found: CellAnswer = plain.decode(answer) if answer else {}
        return found

    def _load_shell(self) -> Any:
        if not self._shell and (package := self.ask({"op": "magics"}).get("package")):
            self._shell = late.load("guest.magics.shell", lambda: package).Shell(self)
        return self._shell


def _ends_in_semicolon(source: str, tree: Any) -> bool:
    if not tree.body or not isinstance(last := tree.body[-1], _ast.Expr):
        return False
    line = source.encode("utf-8", "surrogatepass").splitlines()[(last.end_lineno or 0) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")
