"""What the caller remembers of a fork server's spare with a root. The server does not know which root."""

from __future__ import annotations

import threading


class SpareRecord:
    """A `key` stands for a root, and None for one that cannot be built ahead."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_key: object = None
        self._spare: tuple[object, int] | None = None

    def claim(self, key: object) -> tuple[bool, int | None]:
        """Whether such a root is in demand, and the ticket of a spare that has it. None is given twice."""
        if key is None:
            return False, None
        with self._lock:
            last, self._last_key = self._last_key, key
            if self._spare and self._spare[0] == key:
                ticket, self._spare = self._spare[1], None
                return True, ticket
            return key == last, None

    def note(self, key: object, ticket: int) -> None:
        with self._lock:
            self._spare = key, ticket
