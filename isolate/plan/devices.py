"""A minimal /dev, for a sandbox on the host's kernel."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator

from .layout import Bind, Entry

HARMLESS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def device_parts(granted: Iterable[str] = ()) -> Iterator[Entry | Bind]:
    """The mounts are read-only, which still lets a device be written, but not have its mode changed."""
    yield from _common_parts()
    yield from map(_bind, granted)


@functools.cache
def _common_parts() -> tuple[Entry | Bind, ...]:
    links = (Entry(f"/dev/{name}", "link", target) for name, target in _LINKS.items())
    return Entry("/dev/pts"), *links, *map(_bind, HARMLESS)


def _bind(path: str) -> Bind:
    return Bind(path, os.path.realpath(path), is_directory=False, device=True)
