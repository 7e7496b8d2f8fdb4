"""What every magic is given."""

from __future__ import annotations

import re
import shlex

from .. import evaluate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_EXPANDED = re.compile(r"\$\$|\{\{|\}\}|\$\{[^}]*\}|\$([A-Za-z_]\w*(?:\.\w+)*)|\{([^{}]+)\}")


class UsageError(Exception):
    __module__ = "builtins"  # so that a traceback has only its name


class Call:
    """One use of a magic: its name, the rest of its line, the code that used it, and any cell beneath it."""

    def __init__(self, shell: Any, name: str, line: str, frame: FrameType, body: str = "") -> None:
        self.shell = shell
        self.name = name
        self.line = line
        self.frame = frame
        self.body = body
        self.namespace: dict[str, Any] = shell.notebook.namespace

    def evaluate(self, expression: Any) -> Any:
        return eval(expression, self.frame.f_globals, self.frame.f_locals)

    def expanded(self) -> str:
        """The line, with `{expression}` and `$name` filled in. What Python does not know is the shell's."""
        return _EXPANDED.sub(self._expand, self.line)

    def _expand(self, found: re.Match[str]) -> str:
        if found[0] in ("$$", "{{", "}}"):
            return found[0][0]
        if found[1] and self.line.count("'", 0, found.start()) % 2:
            return found[0]
        expression, suffix = found[1] or found[2], ""
        while expression:
            try:
                value = self.evaluate(f"f'''{{{expression}}}'''" if ":" in expression else expression.strip())
            except Exception:
                # In `$name.txt`, the end is no attribute.
                expression, dot, last = expression.rpartition(".") if found[1] else ("", "", "")
                suffix = dot + last + suffix
            else:
                return found[0] if callable(value) else f"{value}{suffix}"  # as in awk '{print}'
        return found[0]

    def words(self) -> list[str]:
        try:
            return shlex.split(re.sub(r"(^|\s)#\s.*", "", self.expanded()))
        except ValueError as error:
            raise UsageError(f"%{self.name}: {error}.") from None

    def options(self, short: str, *long: str) -> tuple[dict[str, str], list[str]]:
        """The options, which are given as for `getopt`, and the other words."""
        getopt = evaluate.standard("getopt")
        try:
            options, words = getopt.gnu_getopt(self.words(), short, long)
        except getopt.GetoptError as error:
            known = [*(f"-{letter}" for letter in short if letter != ":"), *(f"--{name}" for name in long)]
            takes = ", ".join(known).replace("=", "") or "none"
            raise UsageError(f"%{self.name}: {error}. Here it takes {takes}.") from None
        return dict(options), words
