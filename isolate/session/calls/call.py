"""One request to the agent, from its opening to its outcome. The deadline runs on the host's clock."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Collection
from typing import Any

import attrs

from ...errors import ProtocolError
from ...shared import Violation, frames, messages
from ...shared.checking import checked
from ...shared.messages import Control, JobRequest, Started
from ...shared.multiplexer import OUTPUTS, QUESTIONS, REPLY, STDERR, STDIN, STDOUT, VALUE
from ..drivers.steps import Notifier, Op, Wait, deadline_in, offload
from ..running import RunningSandbox
from .connection import Ending

_SIGKILL = 9
# A caller that meets a deadline this late was away, and what the agent said meanwhile has yet to be read.
_LATE, _TIME_TO_CATCH_UP = 0.1, 0.5
# For a call that takes longer than this, the time to hand its answer from thread to thread does not matter.
_QUICK = 0.004


@attrs.frozen
class Outcome:
    """How a job ended, as the agent tells it. The defaults are those of a job that died with its sandbox."""

    exit_code: int = 128 + _SIGKILL
    signal: int = _SIGKILL
    cpu_time: float = 0.0
    peak_memory: int = 0
    verdict: str | None = None
    state_lost: bool = True

    @classmethod
    def parse(cls, message: object) -> Outcome:
        told = checked(messages.Outcome, message)
        outcome = cls(
            told["exit_code"],
            told.get("signal", 0),
            told["cpu_time"],
            told["peak_memory"],
            told.get("verdict"),
            told.get("state_lost", False),
        )
        in_range = (
            0 <= outcome.exit_code < 256 and 0 <= outcome.signal < 128 and 0 <= outcome.peak_memory < 2**63
        )
        if not in_range or not math.isfinite(outcome.cpu_time):
            raise Violation("an outcome is out of range")
        return outcome


class Call:
    def __init__(self, running: RunningSandbox, request: JobRequest, *, ordered: bool = False) -> None:
        self.request = request
        self.running = running
        self.notifier = Notifier()
        self.outcome: Outcome | None = None
        self.pid: int | None = None
        self.timed_out = False
        # Whether limits.memory cost the sandbox a process meanwhile. It is known after `conclude`.
        self.out_of_memory = False
        self.wall_time = 0.0
        self._connection = running.connection
        self._stopping = False
        self._timer: asyncio.TimerHandle | None = None
        self._kills_before = running.memory_kills(recent_will_do=True)
        self._started = time.monotonic()
        self._deadline = self._started + request.get("timeout", math.inf)
        self._caught_up = 0.0
        with self._connection.held():  # so that no news can come before `channel` is set
            # A write that finds the sandbox dead tells of it at once, before there is a `channel`.
            self.channel = self._connection.open(request, self.notifier.notify, running.plan.request_size)
            if not self._connection.ending:
                self.channel.arrivals = [] if ordered else None
                self.channel.on_change = self._on_change
                running.watchdog.expect(self._catch_up, self._deadline)

    @property
    def over(self) -> bool:
        """Whether nothing more will arrive."""
        return self.channel.closed or self._connection.ending is not None

    def _on_change(self) -> None:
        try:
            while self.channel.messages:
                self._take(self.channel.messages.pop(0))
            if self.channel.closed and not self.outcome:
                raise Violation("a call was closed without an outcome")
        except Violation as violation:
            self._connection.violate(violation)
        if self.outcome:
            self.running.watchdog.forget(self._catch_up)
        if self._timer and self.over:
            self._connection.loop.call_soon_threadsafe(self._timer.cancel)
        if not self.channel.lanes[STDIN].uncopied or self._has_news():
            self.notifier.notify()

    def _has_news(self) -> bool:
        """Besides that more of stdin has gone, for which nobody waits after `write_last`."""
        return bool(self.outcome or self.over or any(lane.buffer for lane in self.channel.lanes))

    def _take(self, message: dict[str, Any]) -> None:
        if self.outcome:
            raise Violation("a call was answered twice")
        if "pid" in message and self.pid is None:
            if not 0 < checked(Started, message)["pid"] < 2**31:
                raise Violation("a process id is out of range")
            self.pid = message["pid"]
        else:
            self.outcome = Outcome.parse(message)
            self.wall_time = time.monotonic() - self._started
            self.timed_out |= self.outcome.verdict == "timeout"

    def wait(self, ready: Callable[[], object], deadline: float | None = None) -> Wait:
        return Wait(self.notifier, lambda: ready() or self.over, deadline, self._read_here)

    def _read_here(self, ready: Callable[[], object]) -> bool:
        return self._connection.read_here(ready, self._started + _QUICK)

    def has_data(self, lane: int) -> bool:
        return bool(self.channel.lanes[lane].buffer)

    def read(self, lane: int) -> bytes:
        if not self.has_data(lane):
            return b""
        with self._connection.held():
            data = self.channel.read(lane)
            if self.channel.lanes[lane].owed:
                self._connection.send_soon()
        return data

    def read_all(self, lanes: Collection[int]) -> list[tuple[int, bytes]]:
        """What these lanes have: in the order in which it came, if the call is `ordered`."""
        channel = self.channel
        with self._connection.held():
            turns: list[list[int]] = []
            if channel.arrivals:
                for lane, size in channel.arrivals:
                    if turns and turns[-1][0] == lane:
                        turns[-1][1] += size
                    elif lane in lanes:
                        turns.append([lane, size])
                channel.arrivals.clear()
            pieces = [(lane, data) for lane, size in turns if (data := channel.read(lane, size))]
            pieces += [(lane, channel.read(lane)) for lane in lanes if channel.lanes[lane].buffer]
            if any(channel.lanes[lane].owed for lane, _ in pieces):
                self._connection.send_soon()
        return pieces

    def has_room(self) -> bool:
        return len(self.channel.lanes[STDIN].buffer) < frames.MAX_DATA

    def write(self, data: bytes | memoryview) -> None:
        """Queue stdin, or end it with no data."""
        with self._connection.held():
            if data:
                self.channel.write(STDIN, data)
            else:
                self.channel.end(STDIN)
        self._connection.send_soon()

    def write_last(self, data: bytes) -> None:
        """Queue all the rest of stdin. It is not copied."""
        with self._connection.held():
            self.channel.write_last(STDIN, data)
        self._connection.send_soon()

    def send(self, message: Control) -> None:
        with self._connection.held():
            self.channel.send(message)
        self._connection.send_soon()

    def time_out_in(self, seconds: float) -> None:
        """For a call whose caller may be busy, or away, when its time is up."""
        self._later(seconds, self.time_out)

    def time_out(self) -> None:
        with self._connection.held():
            if not self.outcome and not self._stopping and not self._is_catching_up(self.time_out):
                self.timed_out = True
                self.stop()

    def _catch_up(self) -> None:
        """The watchdog may have paused the sandbox, since the deadline has passed with no word from us."""
        self.running.watchdog.expect(self._catch_up, time.monotonic())
        self.time_out()

    def _is_catching_up(self, then: Callable[[], None]) -> bool:
        """If so, `then` is called later. A call that ended in time must not pay for its caller's absence."""
        now = time.monotonic()
        if now > self._deadline + _LATE and self._caught_up < self._deadline:
            self._caught_up = now + _TIME_TO_CATCH_UP
        if now < self._caught_up:
            self._later(self._caught_up - now, then)
        return now < self._caught_up

    def stop(self) -> None:
        """Have the agent end all that the call started. If it does not, the sandbox is destroyed."""
        if not self._stopping and not self.over:
            self._stopping = True
            self.send({"stop": True})
            self._await_answer()

    def _await_answer(self) -> None:
        seconds = self.running.guest.reply_timeout
        self._deadline = time.monotonic() + seconds
        self._later(seconds, self._give_up)
        with self._connection.held():
            if not self.outcome:
                self.running.watchdog.expect(self._catch_up, self._deadline)

    def _give_up(self) -> None:
        if self.outcome or self._is_catching_up(self._give_up):
            return
        if self._connection.paused:  # the agent cannot have heard yet
            self._await_answer()
        else:
            self._connection.end(
                Ending("The sandbox was destroyed: its agent did not stop a call.", "timeout")
            )

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        def arm() -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = None if self.over else self._connection.loop.call_later(seconds, action)

        self._connection.loop.call_soon_threadsafe(arm)

    def abandon(self) -> Op[None]:
        """Stop the call and drop its output, for a caller that is leaving with an exception."""
        self.discard()
        if not (yield self.wait(lambda: False, deadline_in(2 * self.running.guest.reply_timeout))):
            self._connection.violate("an abandoned call did not end")

    def discard(self) -> None:
        def drop_output() -> None:
            for lane in (STDOUT, STDERR, OUTPUTS, REPLY, QUESTIONS, VALUE):
                self.read(lane)

        self.notifier.listeners.append(drop_output)
        self.stop()
        drop_output()

    def conclude(self, *, has_children: bool = True) -> Op[tuple[Outcome, str]]:
        """The outcome and its reason, once the call has one or is over.

        A job without children that went well lost nothing for lack of memory, so that is not looked up.
        """
        with self._connection.held():  # the channel closes a moment before its last message is taken
            ending = self._connection.ending
        if ending:
            yield from offload(self.running.destroy)
            if ending.kind is ProtocolError:  # the breach may have been a second answer to this very call
                raise self.running.error()
        if has_children or not self.outcome or self.outcome.exit_code or ending:
            self.out_of_memory = self.running.memory_kills() > self._kills_before
        if ending and not self._had_finished(ending):
            if ending.reason is None:
                raise self.running.error()
            self.wall_time = time.monotonic() - self._started
            ran_out = self._connection.was_cut and self.out_of_memory
            return Outcome(), "memory" if ran_out else ending.reason
        assert self.outcome
        self.out_of_memory |= self.outcome.verdict == "memory"
        return self.outcome, self._reason(self.outcome)

    def _had_finished(self, ending: Ending) -> bool:
        """The outcome overtakes the output, so it is enough only for a handle, which asks for no more."""
        is_handle = self.request.get("follow") and ending.reason is not None
        return self.outcome is not None and bool(self.channel.closed or is_handle)

    def _reason(self, outcome: Outcome) -> str:
        if self.timed_out:
            return "timeout"
        if outcome.verdict == "cpu":
            return "cpu"
        # The victim may have been a child, whose parent then failed in its own way.
        if outcome.exit_code and self.out_of_memory:
            return "memory"
        return "signal" if outcome.signal else "exit"
