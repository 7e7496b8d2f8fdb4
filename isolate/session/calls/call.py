"""One request to the agent, from its opening to its outcome. The deadline runs on the host's clock."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

import attrs

from ...errors import ProtocolError
from ...shared import Violation, frames, messages
from ...shared.messages import Control, JobRequest, Started, checked
from ...shared.multiplexer import QUESTIONS, STDIN
from ..drivers.steps import Notifier, Op, Wait, deadline_in, offload
from ..running import RunningSandbox
from .connection import Ending

_SIGKILL = 9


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
    def __init__(self, running: RunningSandbox, request: JobRequest) -> None:
        self.request = request
        self.running = running
        self.notifier = Notifier()
        self.outcome: Outcome | None = None
        self.pid: int | None = None
        self.timed_out = False
        self.wall_time = 0.0
        self._connection = running.connection
        self._stopping = False
        self._timer: asyncio.TimerHandle | None = None
        self._kills_before = running.memory_kills()
        self._started = time.monotonic()
        running.note_activity()
        with self._connection.held():  # so that no news can come before `channel` is set
            # A write that finds the sandbox dead tells of it at once, before there is a `channel`.
            self.channel = self._connection.open(request, self.notifier.notify, running.plan.request_size)
            if not self._connection.ending:
                self.channel.on_change = self._on_change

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
        if self._timer and self.over:
            self._connection.loop.call_soon_threadsafe(self._timer.cancel)
        self.notifier.notify()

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

    def wait(self, ready: Callable[[], object], deadline: float | None = None) -> Wait:
        return Wait(self.notifier, lambda: ready() or self.over, deadline)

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

    def send(self, message: Control) -> None:
        with self._connection.held():
            self.channel.send(message)
        self._connection.send_soon()

    def time_out_in(self, seconds: float) -> None:
        """For a call whose caller may be busy, or away, when its time is up."""
        self._later(seconds, self.time_out)

    def time_out(self) -> None:
        with self._connection.held():
            if not self.outcome and not self._stopping:
                self.timed_out = True
                self.stop()

    def stop(self) -> None:
        """Have the agent end all that the call started. If it does not, the sandbox is destroyed."""
        if not self._stopping and not self.over:
            self._stopping = True
            self.send({"stop": True})
            self._later(self.running.guest.reply_timeout, self._give_up)

    def _give_up(self) -> None:
        if self.outcome:
            return
        if self._connection.paused:  # the agent cannot have heard yet
            self._later(self.running.guest.reply_timeout, self._give_up)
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
            for lane in range(STDIN + 1, QUESTIONS + 1):
                self.read(lane)

        self.notifier.listeners.append(drop_output)
        self.stop()
        drop_output()

    def conclude(self) -> Op[tuple[Outcome, str]]:
        """The outcome and its reason, once the call has one or is over."""
        ending = self._connection.ending
        if ending:
            yield from offload(self.running.destroy)
            if ending.kind is ProtocolError:  # the breach may have been a second answer to this very call
                raise self.running.error()
        if ending and not self._had_finished(ending):
            if ending.reason is None:
                raise self.running.error()
            self.wall_time = time.monotonic() - self._started
            ran_out = self._connection.was_cut and self.running.memory_kills() > self._kills_before
            return Outcome(), "memory" if ran_out else ending.reason
        assert self.outcome
        return self.outcome, self._reason(self.outcome)

    def _had_finished(self, ending: Ending) -> bool:
        """The outcome overtakes the output, so it is enough only for a handle, which asks for no more."""
        is_handle = self.request.get("follow") and ending.reason is not None
        return self.outcome is not None and bool(self.channel.closed or is_handle)

    def _reason(self, outcome: Outcome) -> str:
        if self.timed_out:
            return "timeout"
        if outcome.verdict:
            return outcome.verdict
        # The victim may have been a child, whose parent then failed in its own way.
        if outcome.exit_code and self.running.memory_kills() > self._kills_before:
            return "memory"
        return "signal" if outcome.signal else "exit"
