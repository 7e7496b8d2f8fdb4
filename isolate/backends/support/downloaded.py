"""Where `isolate setup` keeps the programs that it has downloaded."""

from __future__ import annotations

import os
from pathlib import Path

from ...errors import BackendUnavailableError
from ...host.paths import cache_directory, cache_location


def home_of(name: str) -> Path:
    """The directory of a program, and of those that come with it."""
    return cache_directory() / "programs" / name


def find_installed(name: str) -> str | None:
    """Looking makes no cache, so a backend that needs none still works where there can be none."""
    try:
        is_there = os.access(f"{cache_location()}/programs/{name}/{name}", os.X_OK)
    except BackendUnavailableError:
        return None
    return str(home_of(name) / name) if is_there else None
