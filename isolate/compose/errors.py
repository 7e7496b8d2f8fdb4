"""How a stack fails."""

from __future__ import annotations

from pathlib import Path

from ..errors import PolicyError, SandboxError, printable


class ComposeError(SandboxError):
    """A Compose file is malformed or refused, or a service did not come up. Nothing is left running."""


class RefusedError(ComposeError, PolicyError):
    """The file is at fault, and nothing was started."""


def check_unmoved(checked: Path, now: Path) -> None:
    """A service of another stack may write to the project, and so replace what was checked with a link."""
    if now != checked:
        raise RefusedError(
            printable(f"{checked} has been replaced by a link since the file was read. Start again.")
        )
