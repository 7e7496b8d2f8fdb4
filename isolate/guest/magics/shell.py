"""What a translated cell calls. The methods have the names that IPython's shell gives them."""

from __future__ import annotations

import builtins
import re
import sys

from .. import evaluate
from . import commands, inspection, settings, syntax, timing
from .common import Call, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..notebook import Notebook

_MODULES = (commands, inspection, settings, timing)
_EXPORTED = re.compile(r"(?m)^(?:\w+ = )?get_ipython\(\)\.(run_(line|cell)_magic|system|getoutput)\(")


class Shell:
    def __init__(self, notebook: Notebook) -> None:
        self.notebook = notebook
        self.line_magics: dict[str, Callable[[Call], object]] = {}
        self.cell_magics: dict[str, Callable[[Call], object]] = {}
        for module in _MODULES:
            self.line_magics.update(module.LINE_MAGICS)
            self.cell_magics.update(module.CELL_MAGICS)
        self.reloader = settings.Reloader()
        self._sources: dict[str, str] = {}
        vars(builtins)[syntax.SHELL] = self

    def before_cell(self) -> None:
        self._sources.clear()
        self.reloader.before_cell()

    def translate(self, source: str, filename: str) -> str:
        source = syntax.unwrapped(source)
        evaluate.note_source(filename, self._sources.setdefault(filename, source))
        return syntax.translated(source)

    def serve_export(self, source: str) -> None:
        """A notebook that was saved as a script calls `get_ipython()`. Other code looks for that name to
        learn whether it may use widgets, so it is not there for everyone."""
        if _EXPORTED.search(source):
            self.notebook.namespace.setdefault("get_ipython", lambda: self)

    def run_body(self, call: Call) -> object:
        """Run the Python beneath a cell magic as a cell, with its lines at their numbers."""
        notebook, filename = self.notebook, call.frame.f_code.co_filename
        if filename in self._sources:
            body, shown = "\n" * call.frame.f_lineno + call.body, self._sources[filename]
        else:  # it was given as a string
            body, shown, filename = call.body, call.body, f"<%%{call.name}>"

        def parse(source: str, filename: str, flags: int) -> Any:
            return notebook.parse(body, filename, flags)

        return evaluate.evaluate(shown, filename, notebook.namespace, notebook.wait, parse)

    def system(self, command: str) -> None:
        commands.system(Call(self, "!", command, sys._getframe(1)))

    def getoutput(self, command: str) -> list[str]:
        return commands.getoutput(Call(self, "!", command, sys._getframe(1)))

    def run_line_magic(self, name: str, line: str) -> object:
        return self.find(f"%{name}")(Call(self, name, line, sys._getframe(1)))

    def run_cell_magic(self, name: str, line: str, cell: str) -> object:
        return self.find(f"%%{name}")(Call(self, name, line, sys._getframe(1), cell))

    def find(self, magic: str) -> Callable[[Call], object]:
        magics = self.cell_magics if magic.startswith("%%") else self.line_magics
        if magic.lstrip("%") not in magics:
            raise UsageError(f"There is no {magic} here. {self.listing()}")
        return magics[magic.lstrip("%")]

    def listing(self) -> str:
        lines = " ".join(f"%{name}" for name in sorted(self.line_magics))
        cells = " ".join(f"%%{name}" for name in sorted(self.cell_magics))
        return f"The line magics are {lines}. The cell magics, for a cell's first line, are {cells}."
