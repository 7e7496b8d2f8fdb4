"""What cells and commands have in common: finding their processes, CPU limits, and the outcome."""

from __future__ import annotations

import os
import resource
import time

from ..shared import processes
from ..shared.multiplexer import STDERR, Channel
from . import debugging, saving, workload
from .loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    from ..shared.messages import Control, JobOptions, Outcome, StartRequest
    from .pipes import Sink, Source

_SHORTEST_CPU_CHECK = 0.01
_MOST_LISTINGS = 20
# Of the host's reply timeout: how long a tracer may hold on to a process that is to end.
_SHARE_FOR_TRACERS = 0.3
# In seconds. A longer timeout is left to the host.
_LONGEST_POLL = 2**31 // 1000


class Context:
    """What the agent shares with its jobs."""

    def __init__(self, loop: Loop, setup: StartRequest) -> None:
        self.loop = loop
        self.setup = setup
        self.began = saving.now()
        self.usual_memory = peak_memory()  # the agent's, with no request in hand
        # The agent's own children, and what to do with the wait status and usage of each.
        self.children: dict[int, Callable[[int, Any], None]] = {}
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.mirror = os.open(mirror, os.O_PATH) if (mirror := setup.get("mirror")) else -1
        self.pid_list = processes.PidList()
        self._oom_counter = os.open(setup["oom_counter"], os.O_RDONLY) if setup.get("oom_counter") else -1

    def oom_kills(self) -> int:
        """How often a kernel of the guest's own has killed for memory. The host counts what others do."""
        if self._oom_counter < 0:
            return 0
        return int(os.pread(self._oom_counter, 4096, 0).partition(b"oom_kill ")[2].split()[0])


class Job:
    """One request that runs code. It reports its outcome in one message, and then closes its channel."""

    def __init__(self, context: Context, channel: Channel) -> None:
        self.context = context
        self.channel = channel
        self.request: JobOptions = channel.request
        self.leader = 0  # the agent's child that this job runs under
        self.sink: Sink | None = None
        self.sources: list[Source] = []
        self.stopping = False
        self.finished = False
        self.verdict: Literal["timeout", "cpu", "memory"] | None = None
        self._earlier: list[str] = []
        self._cpu_before = 0.0
        self._oom_kills_before = context.oom_kills()
        channel.on_change = self.on_change
        if 0 < self.request.get("timeout", 0) < _LONGEST_POLL:
            context.loop.call_later(self.request["timeout"], self._time_out)

    def begin(self, leader_is_new: bool) -> None:
        """Note what was there before. Call it before any of the job's code can run."""
        self._earlier = self.context.pid_list.names()
        if self.request.get("cpu_time"):
            self._cpu_before = 0.0 if leader_is_new else self._cpu_used()
            self.context.loop.call_later(0, self._check_cpu)

    def on_change(self) -> None:
        while self.channel.messages:
            self.on_message(self.channel.messages.pop(0))
        if self.sink:
            self.sink.flush()
        for source in self.sources:
            source.resume()

    def on_message(self, message: Control) -> None:
        if message.get("stop") and not self.stopping:
            self.stopping = True
            self.outwait_tracers()
            self.stop()

    def stop(self) -> None:
        """End all that the job started. The outcome follows."""
        raise NotImplementedError

    def finish(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def fail_to_start(self, error: OSError) -> None:
        self.channel.write(STDERR, f"isolate: cannot start a process: {error.strerror}\n".encode())
        self.finish(exited(workload.CANNOT_EXECUTE))

    def outwait_tracers(self) -> None:
        """The job is to end. If it has not in a while, whatever traces its processes is killed."""
        if self.context.setup["debug"]:
            self.context.loop.call_later(self._time_for_tracers(), self._kill_tracers)

    def _time_for_tracers(self) -> float:
        return self.context.setup["reply_timeout"] * _SHARE_FOR_TRACERS

    def _kill_tracers(self) -> None:
        if not self.finished:
            debugging.kill_tracers(self.held_up_by())
            self.outwait_tracers()

    def held_up_by(self) -> list[int]:
        """The processes whose end it awaits."""
        return [process.pid for process in self.members()]

    def members(self, listings: int = 1) -> list[processes.Process]:
        """The leader, and what has appeared since the job began, under it or as an orphan.

        Orphans come to the agent from cells, from a command whose subreaper was killed, and on a kernel that
        has no subreapers.
        """
        table = processes.table(skipped={*self._earlier} - {str(self.leader)}, listings=listings)
        spared = {int(name) for name in self._earlier if name.isdigit()}
        adopter = self.parent_of_orphans()
        orphans = [
            pid
            for pid, process in table.items()
            if process.parent == adopter and pid not in spared and pid not in self.context.children
        ]
        return processes.family(table, [self.leader, *(orphans if self.adopts_orphans() else ())], spared)

    def parent_of_orphans(self) -> int:
        return os.getpid()

    def adopts_orphans(self) -> bool:
        return True

    def kill_members(self) -> None:
        """Kill all but the leader."""
        deadline = time.monotonic() + self._time_for_tracers()

        def select() -> list[int]:
            members = self.members(_MOST_LISTINGS)
            if self.context.setup["debug"] and time.monotonic() > deadline:  # one is held at its exit
                debugging.kill_tracers(process.pid for process in members)
            return [process.pid for process in members if process.running and process.pid != self.leader]

        processes.kill_all(select, self.leader)

    def report(self, outcome: Outcome) -> None:
        self.finished = True
        self.context.loop.cancel(self._check_cpu)
        self.context.loop.cancel(self._time_out)
        if not self.verdict and self.context.oom_kills() > self._oom_kills_before:
            self.verdict = "memory"
        if self.verdict:
            outcome["verdict"] = self.verdict
        self.channel.send(outcome)

    def close(self) -> None:
        for source in self.sources:
            source.release()
        self.sources = []
        if self.sink:
            self.sink.close()
        self.channel.on_change = None
        self.channel.close()

    def _time_out(self) -> None:
        # In a running copy the channel is closed, and the deadline was the original's.
        if not self.stopping and not self.channel.closed:
            self.verdict = "timeout"
            self.on_message({"stop": True})

    def _cpu_used(self) -> float:
        return sum(process.cpu_time for process in self.members()) - self._cpu_before

    def _check_cpu(self) -> None:
        left = self.request["cpu_time"] - self._cpu_used()
        if left > 0:
            soonest = left / (os.cpu_count() or 1)
            self.context.loop.call_later(max(soonest, _SHORTEST_CPU_CHECK), self._check_cpu)
        elif not self.stopping:
            self.verdict = "cpu"
            self.on_message({"stop": True})


def peak_memory() -> int:
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def exited(exit_code: int, cpu_time: float = 0.0, peak_memory: int = 0) -> Outcome:
    return {"exit_code": exit_code, "cpu_time": cpu_time, "peak_memory": peak_memory}


def outcome_of(status: int, usage: Any) -> Outcome:
    """Of a process that `wait4` returned."""
    signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
    exit_code = 128 + signal if signal else os.WEXITSTATUS(status)
    outcome = exited(exit_code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
    if signal:
        outcome["signal"] = signal
    return outcome
