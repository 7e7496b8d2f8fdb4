"""Holds, by polling from the host, the limits that no kernel holds for us. It runs on the reactor."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable

from ..backends.base import Guest, Throttle
from ..policy import Limits
from ..shared.multiplexer import Channel
from .calls.connection import Connection, Ending

_MIB = 1024 * 1024
# The next look comes before even a quick allocator could have used up the room that is left.
_FASTEST_ALLOCATION = 4096 * _MIB
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 1.0
_IDLE_INTERVAL = 0.25
# How long freed memory may take to show, before another process is killed.
_SETTLING_TIME = 0.1
_HARD_MARGIN = 512 * _MIB

_CPU_PERIOD = 0.05
# Seconds of pause that may be owed. More means that the guest has a way to wake itself.
_LARGEST_CPU_DEBT = 10.0


class Watchdog:
    def __init__(self, connection: Connection, guest: Guest, limits: Limits) -> None:
        self.kills = 0
        self._connection = connection
        self._reply_timeout = guest.reply_timeout
        self._timers: dict[Callable[[], None], asyncio.TimerHandle] = {}
        self._gauge = guest.memory_in_use
        self._memory = limits.memory or 0
        self._lifetime = limits.lifetime
        self._last_used = 0
        self._over_since: float | None = None
        self._shedding: Channel | None = None
        self._active_until = 0.0
        self._throttle = guest.throttle
        self._cpus = limits.cpus or 0.0
        self._cpu_debt = 0.0
        self._cpu_seen = (time.monotonic(), 0.0)
        if self._gauge:
            self._gauge()  # a gauge that cannot work fails the start
        connection.loop.call_soon_threadsafe(self._begin)

    def note_activity(self) -> None:
        """A call is starting, so memory has to be watched closely."""
        if self._gauge:
            now = time.monotonic()
            was_idle, self._active_until = self._active_until < now, now + _LONGEST_INTERVAL
            if was_idle:
                loop = self._connection.loop
                loop.call_soon_threadsafe(self._after, _SHORTEST_INTERVAL, self._check_memory)

    def stop(self) -> None:
        def cancel() -> None:
            while self._timers:
                self._timers.popitem()[1].cancel()

        self._connection.loop.call_soon_threadsafe(cancel)

    def begin_lifetime(self) -> None:
        if self._lifetime:
            self._after(self._lifetime, self._end_lifetime)

    def _end_lifetime(self) -> None:
        message = f"The sandbox was destroyed: it reached limits.lifetime ({self._lifetime:g} s)."
        self._connection.end(Ending(message, "timeout"))

    def _begin(self) -> None:
        self.begin_lifetime()
        if self._gauge:
            self._after(_IDLE_INTERVAL, self._check_memory)
        if self._throttle:
            self._cpu_seen = (time.monotonic(), self._throttle.cpu_time())
            self._after(_CPU_PERIOD, self._check_cpu)

    def _after(self, seconds: float, check: Callable[[], None]) -> None:
        if check in self._timers:
            self._timers[check].cancel()
        if not self._connection.ending:
            self._timers[check] = self._connection.loop.call_later(seconds, self._run, check)

    def _run(self, check: Callable[[], None]) -> None:
        try:
            if not self._connection.ending:
                check()
        except Exception as error:
            ending = Ending(
                f"The sandbox was destroyed: its use could no longer be measured ({error}).", "signal"
            )
            # Most likely it has just died, and then its stream is about to tell the better story.
            self._connection.loop.call_later(_SETTLING_TIME, self._connection.end, ending)

    def _check_memory(self) -> None:
        assert self._gauge
        now, used = time.monotonic(), self._gauge()
        interval = min(
            max((self._memory - used) / _FASTEST_ALLOCATION, _SHORTEST_INTERVAL), _LONGEST_INTERVAL
        )
        if used <= self._memory:
            self._over_since = self._shedding = None
            if self._active_until < now and not self._connection.busy:
                interval = max(interval, _IDLE_INTERVAL)
        else:
            interval = self._on_too_much(used, now)
        self._last_used = used
        self._after(interval, self._check_memory)

    def _on_too_much(self, used: int, now: float) -> float:
        """Have the agent kill the workload. If that does not help, the whole sandbox goes."""
        if self._over_since is None:
            self._over_since = now
        elif now - self._over_since > self._reply_timeout or used > max(
            self._last_used, self._memory + _HARD_MARGIN
        ):
            self._connection.end(
                Ending("The sandbox was destroyed: it stayed above limits.memory.", "memory")
            )
        if self._shedding is None:
            self.kills += 1
            self._shedding = self._connection.open({"op": "shed"}, lambda: None)
        elif self._shedding.closed and used >= self._last_used:
            self._shedding = None
        return _SETTLING_TIME if self._shedding else _SHORTEST_INTERVAL

    def _check_cpu(self) -> None:
        throttle: Throttle | None = self._throttle
        assert throttle
        (then, before), now, used = self._cpu_seen, time.monotonic(), throttle.cpu_time()
        self._cpu_seen = (now, used)
        self._cpu_debt = max(0.0, self._cpu_debt + max(0.0, used - before) / self._cpus - (now - then))
        if self._cpu_debt > _LARGEST_CPU_DEBT + _CPU_PERIOD * (os.cpu_count() or 1) / self._cpus:
            self._connection.end(Ending("The sandbox was destroyed: it stayed above limits.cpus.", "cpu"))
        elif self._cpu_debt > _CPU_PERIOD / 2:
            throttle.pause()
        else:
            throttle.resume()
        self._after(_CPU_PERIOD, self._check_cpu)
