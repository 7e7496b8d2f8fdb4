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
        self._overlooked: list[int] = []
        self._overlooked_for = 0.0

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

    def overlook(self, fds: list[int], seconds: float) -> None:
        """The next turn is not woken by these, and waits no longer than `seconds`."""
        self._overlooked, self._overlooked_for = fds, seconds

    def _wait(self) -> list[tuple[int, int]]:
        wait = max(0.0, min(self._timers.values()) - time.monotonic()) * 1000 if self._timers else None
        if not self._overlooked:
            return self._poll.poll(wait)
        overlooked, self._overlooked = self._watchers.keys() & self._overlooked, []
        for fd in overlooked:
            self._poll.unregister(fd)
        longest = self._overlooked_for * 1000
        events = self._poll.poll(longest if wait is None else min(wait, longest))
        for fd in overlooked:
            self._poll.register(fd, sum(self._watchers[fd]))
        return events

    def turn(self) -> None:
        """Wait for something to happen, and handle it."""
        for fd, happened in self._wait():
            for event, other in ((READ, WRITE), (WRITE, READ)):
                if happened & ~other and (callback := self._watchers.get(fd, {}).get(event)):
                    callback()
        if self._timers:
            self._run_timers()

    def _run_timers(self) -> None:
        now = time.monotonic()
        for callback in list(self._timers):
            if self._timers.get(callback, now) < now:
                del self._timers[callback]
                callback()
