"""What the watchdog looks at. Each check is a generator, which yields the seconds until its next look."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ....linux.meter import Meter
    from ...base import Throttle
    from .slot import Slot

    Check = Iterator[float]

_MIB = 1024 * 1024
# The next look comes before even a quick allocator could have used up the room that is left.
_FASTEST_ALLOCATION = 4096 * _MIB
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.01, 1.0
_IDLE_INTERVAL = 0.25
# How long freed memory may take to show, before another process is killed.
_SETTLING_TIME = 0.1
_HARD_MARGIN = 512 * _MIB

_CPU_PERIOD = 0.05
# Seconds of pause that may be owed. More means that the guest has a way to wake itself.
_LARGEST_CPU_DEBT = 10.0
# CPU seconds that a paused sandbox may take, as stragglers and a runtime's bookkeeping do.
_MOST_WHILE_PAUSED = 2.0


class Watched:
    """One sandbox. `notify` has the caller look at `slot`, and `kill` ends the sandbox without the caller."""

    def __init__(
        self,
        slot: Slot,
        reply_timeout: float,
        throttle: Throttle | None,
        notify: Callable[[], None],
        kill: Callable[[], None],
    ) -> None:
        self.slot = slot
        # Memory is watched closely until then, even with no call under way.
        self.active_until = 0.0
        self._reply_timeout = reply_timeout
        self._throttle = throttle
        self._notify = notify
        self._kill = kill
        self._paused_for: set[str] = set()

    def guarded(self, check: Check) -> Check:
        """A check that cannot go on takes the sandbox with it."""
        try:
            for seconds in check:
                yield seconds
                if self.slot.is_ended:
                    return
        except Exception as error:
            # Most likely it has just died, and then its stream is about to tell the better story.
            yield _SETTLING_TIME
            self._destroy("signal", f"its use could no longer be measured ({error})")

    def lifetime(self, seconds: float) -> Check:
        while (left := self.slot.lifetime_end - time.monotonic()) > 0:
            yield left
        self._destroy("timeout", f"it reached limits.lifetime ({seconds:g} s)")

    def deadlines(self) -> Check:
        """The guest agent stops a call on time, and else the caller destroys the sandbox. This is for when
        neither has. Only the caller can tell whether the call is over by now, so the sandbox has to last.
        """

        def left() -> float:
            return self.slot.deadline + self._reply_timeout - time.monotonic()

        while True:
            # A call that begins meanwhile cannot be overdue any sooner.
            yield min(left(), self._reply_timeout)
            yield from self._await_caller("timeout", lambda: left() > 0)

    def memory(self, gauge: Callable[[], int], limit: int, meter: Meter | None) -> Check:
        """Kill the largest process, as a kernel would. If that does not help, the whole sandbox goes."""
        measure = self._without_checkpoints(gauge, meter)
        while True:
            if (used := measure()) > limit:
                yield from self._shed(measure, used, limit, meter)
                continue
            is_idle = not self.slot.calls and self.active_until < time.monotonic()
            shortest = _IDLE_INTERVAL if is_idle else SHORTEST_INTERVAL
            yield min(max((limit - used) / _FASTEST_ALLOCATION, shortest), LONGEST_INTERVAL)

    def _without_checkpoints(self, gauge: Callable[[], int], meter: Meter | None) -> Callable[[], int]:
        """What a runtime takes in order to save the guest is not the guest's doing."""
        seen = self.slot.checkpoints

        def measure() -> int:
            nonlocal seen
            used, before, seen = gauge(), seen, self.slot.checkpoints
            return used - meter.excuse_runtime() if meter and (seen % 2 or seen != before) else used

        return measure

    def _shed(self, measure: Callable[[], int], used: int, limit: int, meter: Meter | None) -> Check:
        slot, time_left, is_falling = self.slot, self._reply_timeout, False
        while used > limit:
            if not is_falling and slot.kills_answered == slot.kills_wanted:
                slot.kills += 1
                if meter and meter.sees_workload:
                    meter.kill_largest()
                else:
                    slot.kills_wanted += 1
                    self._notify()
                    yield SHORTEST_INTERVAL
                    yield from self._await_caller("memory", lambda: slot.kills_passed_on == slot.kills_wanted)
            # In seconds of looking, rather than of waiting for the caller. A wake-up can cut one short.
            until = time.monotonic() + _SETTLING_TIME
            while (left := until - time.monotonic()) > 0:
                yield left
            time_left -= _SETTLING_TIME
            last, used = used, measure()
            is_falling = used < last
            if used > limit and (time_left < 0 or used > max(last, limit + _HARD_MARGIN)):
                self._destroy("memory", "it stayed above limits.memory")
                yield 0

    def cpu(self, cpus: float) -> Check:
        assert self._throttle
        debt, then, before = 0.0, time.monotonic(), self._throttle.cpu_time()
        while debt <= _LARGEST_CPU_DEBT + _CPU_PERIOD * (os.cpu_count() or 1) / cpus:
            (self._pause if debt > _CPU_PERIOD / 2 else self._resume)("cpu")
            yield _CPU_PERIOD
            now, used = time.monotonic(), self._throttle.cpu_time()
            debt = max(0.0, debt + max(0.0, used - before) / cpus - (now - then))
            then, before = now, used
        self._destroy("cpu", "it stayed above limits.cpus")

    def _await_caller(self, reason: str, has_acted: Callable[[], bool]) -> Check:
        """Keep the sandbox paused meanwhile. One that runs all the same is destroyed, for `reason`."""
        if has_acted():
            return
        assert self._throttle
        taken, before = 0.0, self._throttle.cpu_time()
        while not has_acted():
            self._pause(reason)
            self._notify()
            yield _CPU_PERIOD
            used = self._throttle.cpu_time()
            taken, before = taken + max(0.0, used - before), used
            if taken > _MOST_WHILE_PAUSED:
                self._destroy(reason, "it was past a limit, and did not stay paused")
        self._resume(reason)

    def _pause(self, reason: str) -> None:
        assert self._throttle
        self._paused_for.add(reason)
        self._throttle.pause()

    def _resume(self, reason: str) -> None:
        assert self._throttle
        self._paused_for.discard(reason)
        if not self._paused_for:
            self._throttle.resume()

    def _destroy(self, reason: str, why: str) -> None:
        self.slot.end(reason, why)
        self._kill()
        self._notify()
