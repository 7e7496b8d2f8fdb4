"""`%%isolate`: runs a notebook's cell in a sandbox that lasts from cell to cell."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TextIO

import attrs
import click
from IPython.core.error import UsageError

from ..errors import SandboxError
from ..handles.sandbox import Sandbox
from ..host.rendering import SafeBundles, safe_text
from ..policy import Limits
from ..policy.flags import sandbox_arguments
from ..result import Result
from ..session.ops.arguments import FROM_POLICY
from ..session.ops.run import Language
from .usage import usage

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class _Brief(BaseException):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this, instead of our frames."""
        return str(self).splitlines()


class CellFailed(_Brief, Exception):
    """Stops "Run All", as the failure of any other cell does."""


class CellInterrupted(_Brief, KeyboardInterrupt):
    pass


class Magic:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._sandboxes: dict[str, Sandbox] = {}
        self._last_flags: dict[str, Any] | None = None

    def close(self) -> None:
        while self._sandboxes:
            self._sandboxes.popitem()[1].close()

    def run(self, line: str, cell: str) -> None:
        """Run the cell in a sandbox. `%%isolate --help` lists the flags."""
        try:
            flags = usage.make_context(usage.name, shlex.split(line, comments=True)).params
        except click.exceptions.Exit:  # --help
            return
        except (click.ClickException, ValueError) as error:
            problem = error.format_message() if isinstance(error, click.ClickException) else error
            raise UsageError(f"{problem} See %%isolate --help.") from None
        outputs, kept = flags.pop("outputs"), flags.pop("result")
        if outputs and flags["language"] != "python":
            raise UsageError("--output is for Python cells. Use --result.")
        try:
            sandbox, result = self._run(cell, **flags)
            if kept:
                self._shell.user_ns[kept] = result
            if result.ok:
                self._shell.user_ns.update({name: sandbox.get(name) for name in outputs})
        except KeyboardInterrupt:
            raise CellInterrupted("Interrupted.") from None
        except (SandboxError, TypeError, ValueError) as error:
            raise CellFailed(safe_text(f"{type(error).__name__}: {error}")) from None
        ending = safe_text(str(attrs.evolve(result, stdout_bytes=b"", stderr_bytes=b"", outputs=[])))
        if not result.ok:
            raise CellFailed(ending)
        if ending:
            print(ending, file=sys.stderr)

    def _run(
        self, cell: str, language: Language, inputs: list[str], reset: bool, timeout: str | None, **flags: Any
    ) -> tuple[Sandbox, Result]:
        sandbox = self._sandbox(flags, reset)
        for name in inputs:
            if name not in self._shell.user_ns:
                raise UsageError(f"--input: the notebook has no variable {name!r}.")
        seconds = FROM_POLICY if timeout is None else Limits(timeout=timeout).timeout
        bundles = SafeBundles()
        return sandbox, sandbox.run(
            cell,
            language=language,
            variables={name: self._shell.user_ns[name] for name in inputs},
            timeout=seconds,
            on_stdout=_live(sys.stdout, sandbox.policy.limits.output),
            on_stderr=_live(sys.stderr, sandbox.policy.limits.output),
            on_output=lambda output: self._shell.display_pub.publish(bundles.of(output)),
        )

    def _sandbox(self, flags: dict[str, Any], reset: bool) -> Sandbox:
        if self._last_flags and not any(flags.values()):
            flags = self._last_flags
        # Even if it fails to start: the next bare cell must not run behind a weaker wall.
        self._last_flags = flags
        key = repr(sorted(flags.items()))
        sandbox = self._sandboxes.get(key)
        if sandbox and sandbox.alive and not reset:
            return sandbox
        if sandbox:
            self._sandboxes.pop(key).close()
            if not reset:
                print("[The sandbox had been destroyed. This is a new one.]", file=sys.stderr)
        sandbox = self._sandboxes[key] = Sandbox(**sandbox_arguments(flags))
        return sandbox


def _live(stream: TextIO, room: int) -> Callable[[str], None]:
    """Passes on at most `room` characters, since a notebook keeps all that it is shown."""

    def write(text: str) -> None:
        nonlocal room
        if room > 0:
            stream.write(safe_text(text[:room]))
            stream.flush()
            room -= len(text)

    return write


_loaded: dict[InteractiveShell, Magic] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    magic = _loaded[shell] = Magic(shell)
    shell.register_magic_function(magic.run, "cell", "isolate")


def unload(shell: InteractiveShell) -> None:
    if shell in _loaded:
        _loaded.pop(shell).close()
        shell.magics_manager.magics["cell"].pop("isolate", None)
