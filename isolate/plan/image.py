"""An unpacked image as the guest's programs. Nothing in it is trusted, and no link in it is followed."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from ..errors import PolicyError
from ..shared.accounts import MERGED, merge
from ..shared.trees import open_regular
from .host import SYSTEM_PATH, Userland
from .layout import Entry, ancestors
from .skeleton import skeleton

if TYPE_CHECKING:
    from ..images import Image

_LARGEST_TABLE = 1024 * 1024

# For an image that is not unpacked here, but by an engine.
UNSEEN = Userland((), {"LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1", "PATH": SYSTEM_PATH}, None)


def image_userland(image: Image) -> Userland:
    parts = _own_files(str(image.root)) if image.cached else _own_files.__wrapped__(str(image.root))
    return Userland(parts, {**UNSEEN.environment, **image.env}, None)


@functools.lru_cache(maxsize=64)
def _own_files(root: str) -> tuple[Entry, ...]:
    return tuple(_merged(root))


def _merged(root: str) -> Iterator[Entry]:
    """The image keeps its accounts and its git settings, after ours."""
    for entry in skeleton(allow_root=False):
        if isinstance(entry, Entry) and entry.path in MERGED:
            yield attrs.evolve(entry, content=merge(entry.path, entry.content, read_table(root + entry.path)))


def read_table(path: str) -> str:
    if os.path.realpath(path) != path:
        return ""
    try:
        with open(open_regular(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            return os.fsdecode(file.read(_LARGEST_TABLE))
    except OSError:
        return ""


def check_reachable(name: str, root: str, path: str) -> None:
    """A directory of ours would replace a link on the way to `path`, and hide what lies behind it."""
    for step in reversed([path, *ancestors(path)]):
        if os.path.islink(root + step):
            raise PolicyError(
                f"{name}: {step} is a link in the image, to {os.readlink(root + step)!r}. Name the real path."
            )
