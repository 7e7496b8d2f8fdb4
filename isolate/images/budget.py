"""How far an image may expand. Each stage of reading one gets a budget of its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from ..policy import values
from .image import Defect

_SETTING = "ISOLATE_IMAGE_MAX_SIZE"
_BYTES_PER_ENTRY = 16 << 10
# Names may take this share of the limit in memory, each with its place in a table.
_SHARE_FOR_NAMES, _PLACE_IN_A_TABLE = 128, 100
_REMEDY = f"If you trust it, raise {_SETTING}."


class Budget:
    """`on_spend` may end the reading, by an exception."""

    def __init__(self, on_spend: Callable[[], None] = lambda: None) -> None:
        self._on_spend = on_spend
        self._limit = values.size(_SETTING, os.environ.get(_SETTING) or "32GiB")
        self._bytes = 0
        self._entries = 0
        self._names = 0

    def spend(self, size: int) -> None:
        self._on_spend()
        self._bytes += size
        if self._bytes > self._limit:
            raise Defect(f"it expands to more than {self._limit} bytes", _REMEDY)

    def count_entry(self) -> None:
        """Empty files and directories cost no bytes of the archive's, but use up inodes."""
        self._entries += 1
        if self._entries * _BYTES_PER_ENTRY > self._limit:
            raise Defect(f"it has more than {self._limit // _BYTES_PER_ENTRY} entries", _REMEDY)

    def keep_name(self, name: str) -> None:
        """Long names compress to nothing, and are kept in memory."""
        self._names += sys.getsizeof(name) + _PLACE_IN_A_TABLE
        if self._names > (most := self._limit // _SHARE_FOR_NAMES):
            raise Defect(f"its files' names take more than {most} bytes of memory", _REMEDY)
