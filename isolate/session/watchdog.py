"""One sandbox's dealings with the watchdog, which `backends.support.watchdog` describes.

What the watchdog's process cannot look at is looked at on the reactor instead, by the same checks: a sandbox
whose processes are out of the host's reach, and a gauge or throttle of a third party's own.
"""

from __future__ import annotations

import asyncio
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from ..backends.base import Guest
from ..backends.support.limits import left_to_caller
from ..backends.support.watchdog.checks import LONGEST_INTERVAL, Watched
from ..backends.support.watchdog.slot import Slot
from ..errors import BackendUnavailableError
from ..policy import Limits
from .calls.connection import DIED, Connection, Ending

if sys.platform == "linux":
    from ..backends.support.watchdog.client import WatchdogProcess, watchdog_process

if TYPE_CHECKING:
    from ..backends.support.messages import WatchedLimits
    from ..backends.support.watchdog.checks import Check

_DISK_INTERVAL = 0.25


def start_early() -> None:
    """Call it before a launch, so that a caller's first sandbox does not wait for the watchdog's process."""
    if sys.platform == "linux":
        watchdog_process()


def _try_gauge(gauge: Callable[[], int]) -> None:
    """One that cannot work fails the start."""
    try:
        gauge()
    except (FileNotFoundError, ProcessLookupError) as error:
        raise BackendUnavailableError(
            f"The sandbox's memory cannot be measured, most likely since it died while starting ({error}).",
            "Check that the host has memory to spare, then try again.",
        ) from None


class Watchdog:
    """Make it once the wall has been read back, and before any code runs."""

    def __init__(self, connection: Connection, guest: Guest, limits: Limits, cleanup: ExitStack) -> None:
        self._connection = connection
        self._lifetime = limits.lifetime
        self._disk_fault = guest.disk_fault
        self._process: WatchdogProcess | None = None
        self._number = 0
        self._slot = Slot()
        # For each call under way, by what catches up with it: when the caller has to act.
        self._deadlines: dict[Callable[[], None], float] = {}
        self._woken = math.inf
        self._timers: dict[Check, asyncio.TimerHandle] = {}
        if guest.memory_in_use:
            _try_gauge(guest.memory_in_use)
        left = left_to_caller(guest, limits)
        if "timeout" not in left:
            self._process = watchdog_process()
            self._number, self._slot = self._process.take_slot(connection.loop, self._on_news, cleanup)
            cleanup.callback(self._leave_slot)
        self._slot.deadline = math.inf
        self.begin_lifetime()
        connection.explain_death = self._ending
        if self._process:
            self._look_outside(self._process, guest, limits, left)
        self._look_here(guest, limits, left, cleanup)

    def _look_outside(self, process: WatchdogProcess, guest: Guest, limits: Limits, left: list[str]) -> None:
        assert guest.wall.pid
        watched: WatchedLimits = {
            "reply_timeout": guest.reply_timeout,
            "lifetime": limits.lifetime,
            "memory": limits.memory if guest.memory_in_use and "memory" not in left else None,
            "cpus": limits.cpus if guest.throttle and "cpus" not in left else None,
        }
        self._woken = 0.0 if watched["memory"] else math.inf
        try:
            process.watch(self._number, guest.wall.pid, guest.meter, watched)
        except ProcessLookupError:
            self._connection.end(DIED)

    def _look_here(self, guest: Guest, limits: Limits, left: list[str], cleanup: ExitStack) -> None:
        here = Watched(self._slot, guest.reply_timeout, guest.throttle, self._on_news, self._on_news)
        checks = []
        if limits.lifetime and "lifetime" in left:
            checks.append(here.lifetime(limits.lifetime))
        if limits.memory and guest.memory_in_use and "memory" in left:
            checks.append(here.memory(guest.memory_in_use, limits.memory, None))
        if limits.cpus and "cpus" in left:
            checks.append(here.cpu(limits.cpus))
        if guest.disk_fault:
            checks.append(self._disk())
        if checks:
            cleanup.callback(self._connection.loop.call_soon_threadsafe, self._cancel_timers)
        for check in checks:
            self._connection.loop.call_soon_threadsafe(self._advance, here.guarded(check))

    def _disk(self) -> Check:
        while True:
            yield _DISK_INTERVAL
            self._on_news()

    def _advance(self, check: Check) -> None:
        if not self._connection.ending and (seconds := next(check, None)) is not None:
            self._timers[check] = self._connection.loop.call_later(seconds, self._advance, check)

    @property
    def kills(self) -> int:
        """Of processes, for memory."""
        return self._slot.kills

    def begin_lifetime(self) -> None:
        self._slot.lifetime_end = time.monotonic() + (self._lifetime or math.inf)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        self._slot.checkpoints += 1
        try:
            yield
        finally:
            self._slot.checkpoints += 1

    def expect(self, catch_up: Callable[[], None], deadline: float) -> None:
        """A call is under way. Should the caller miss `deadline`, the sandbox is paused, and `catch_up` is
        called on the reactor, to give a later one. Hold the connection for this, and for `forget`.
        """
        self._deadlines[catch_up] = deadline
        self._slot.calls, self._slot.deadline = len(self._deadlines), min(self._deadlines.values())
        if self._process and (now := time.monotonic()) > self._woken + LONGEST_INTERVAL:
            self._woken = now
            self._process.wake(self._number)

    def forget(self, catch_up: Callable[[], None]) -> None:
        self._deadlines.pop(catch_up, None)
        self._slot.calls = len(self._deadlines)
        self._slot.deadline = min(self._deadlines.values()) if self._deadlines else math.inf

    def _ending(self) -> Ending | None:
        slot = self._slot
        if slot.is_ended:
            return Ending(
                f"The sandbox was destroyed: {slot.message.decode(errors='replace')}.", slot.reason.decode()
            )
        if self._disk_fault and (fault := self._disk_fault()):
            return Ending(f"The sandbox was destroyed: {fault}.", "signal")
        if self._process and self._process.is_stopped:
            return Ending(
                "The sandbox was destroyed: the watchdog, which held its limits, has died.", "signal"
            )
        return None

    def _on_news(self) -> None:
        with self._connection.held():
            slot, now = self._slot, time.monotonic()
            if ending := self._ending():
                self._connection.end(ending)
            if self._connection.ending:
                return
            if (wanted := slot.kills_wanted) != slot.kills_passed_on:
                self._ask_for_kill(wanted)
            for catch_up in [catch_up for catch_up, deadline in self._deadlines.items() if deadline < now]:
                catch_up()

    def _ask_for_kill(self, number: int) -> None:
        def on_change() -> None:
            if not self._connection.ending and channel.closed:
                self._slot.kills_answered = number

        channel = self._connection.open({"op": "shed"}, on_change)
        self._slot.kills_passed_on = number

    def _leave_slot(self) -> None:
        """Another sandbox may get it, while results of this one are still being made."""
        with self._connection.held():
            self._slot = Slot.from_buffer_copy(self._slot)

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
