"""Progress, for a person at a terminal and nobody else."""

from __future__ import annotations

import os
import sys

from ..errors import printable


def terminal() -> int | None:
    """The descriptor of stderr, if that is a terminal."""
    try:
        fd = sys.stderr.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    return fd if os.isatty(fd) else None


def say(message: str) -> None:
    if terminal() is not None:
        print(printable(message), file=sys.stderr, flush=True)
