"""Following the links of a tree that is not the host's root, such as an image or a snapshot."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

_MOST_LINKS = 40


def resolved(path: str, target_of: Callable[[str], str | None]) -> str | None:
    """As it would be inside, so that no link leads out. `None` for a loop. Only a link has a target."""
    pending, real, links = path.split("/")[::-1], "/", 0
    while pending:
        step = posixpath.normpath(posixpath.join(real, pending.pop()))
        if (target := target_of(step)) is None:
            real = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            return None
        real = "/" if target.startswith("/") else real
        pending += target.split("/")[::-1]
    return real
