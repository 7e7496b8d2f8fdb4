"""How far an image may expand. Each stage of reading one gets a budget of its own."""

from __future__ import annotations

import os

from ..policy import values
from .image import Defect

_SETTING = "ISOLATE_IMAGE_MAX_SIZE"
_BYTES_PER_ENTRY = 16 << 10
_REMEDY = f"If you trust it, raise {_SETTING}."


class Budget:
    def __init__(self) -> None:
        self._limit = values.size(_SETTING, os.environ.get(_SETTING) or "32GiB")
        self._bytes = 0
        self._entries = 0

    def spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._limit:
            raise Defect(f"it expands to more than {self._limit} bytes", _REMEDY)

    def count_entry(self) -> None:
        """Empty files and directories cost no bytes of the archive's, but use up inodes."""
        self._entries += 1
        if self._entries * _BYTES_PER_ENTRY > self._limit:
            raise Defect(f"it has more than {self._limit // _BYTES_PER_ENTRY} entries", _REMEDY)
