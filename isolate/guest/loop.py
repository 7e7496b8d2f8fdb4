"""A minimal event loop. Importing asyncio would cost several interpreter starts."""

from __future__ import annotations

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

READ = select.POLLIN
WRITE = select.POLLOUT


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, dict[int, Callable[[], None]]] = {}
        self._timers: dict[Callable[[], None], float] = {}

    def watch(self, fd: int, event: int, callback: Callable[[], None]) -> None:
        """Call `callback` whenever `fd` may be ready. It must put up with being wrong."""
        watchers = self._watchers.setdefault(fd, {})
        watchers[event] = callback
        self._poll.register(fd, sum(watchers))

    def unwatch(self, fd: int, event: int) -> None:
        watchers = self._watchers.get(fd, {})
        if watchers.pop(event, None) is None:
            return
        if watchers:
            self._poll.register(fd, sum(watchers))
        else:
            del self._watchers[fd]
            self._poll.unregister(fd)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timers[callback] = time.monotonic() + seconds

    def cancel(self, callback: Callable[[], None]) -> None:
        self._timers.pop(callback, None)

    def turn(self) -> None:
        """Wait for something to happen, and handle it."""
        wait = max(0.0, min(self._timers.values()) - time.monotonic()) * 1000 if self._timers else None
        for fd, happened in self._poll.poll(wait):
            for event, other in ((READ, WRITE), (WRITE, READ)):
                callback = self._watchers.get(fd, {}).get(event)
                if callback and happened & ~other:
                    callback()
        now = time.monotonic()
        for callback in list(self._timers):
            if self._timers.get(callback, now) < now:
                del self._timers[callback]
                callback()
