"""What the caller remembers of a fork server's furnished spare. The server itself knows only its pid."""

from __future__ import annotations

import threading


class SpareRecord:
    """A `key` stands for a root, and None for one that cannot be built ahead."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_key: object = None
        self._spare: tuple[object, int] | None = None

    def claim(self, key: object) -> tuple[bool, int | None]:
        """Whether such a root is in demand, and the pid of a spare that has it. No pid is given twice."""
        if key is None:
            return False, None
        with self._lock:
            last, self._last_key = self._last_key, key
            if self._spare and self._spare[0] == key:
                pid, self._spare = self._spare[1], None
                return True, pid
            return key == last, None

    def note(self, key: object, pid: int) -> None:
        with self._lock:
            self._spare = key, pid
