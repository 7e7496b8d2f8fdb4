"""The checks that are made on twins: mounts, and each limit. Every excess is bounded, in case it succeeds."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..describe.tables import size_text
from ..errors import SandboxClosedError, UnsupportedError
from ..policy import Mount
from ..session.drivers.in_thread import run_blocking
from ..session.ops.sync import sync
from ..session.session import Session
from ..shared import processes
from .canaries import Folder, Listener
from .prober import Answer, probe, twin
from .verification import Check

LIMITS = ("processes", "disk", "output", "timeout", "memory", "cpus", "lifetime")
# Those that root of the compartment might have a way round.
ROOTS_LIMITS = ("processes", "disk", "memory")

_MIB = 1024 * 1024
_MEMORY, _DISK, _PROCESSES, _OUTPUT = 128 * _MIB, 4 * _MIB, 24, 4096
_CPUS, _SPIN = 0.25, 0.8
# A share is held on average, and each period's is there at once.
_CPU_SLACK = 1.8
_BRIEF = 0.2
# Seconds for which an excess is kept up, so that a watchdog can notice.
_DWELL = 3
_TOLD_BY_GUEST = ("processes", "disk")


class MountsAndLimits:
    """Holds the first twin, which has the small limits and a read-only mount."""

    def __init__(self, original: Session, place: Path, owner: int, cleanup: ExitStack) -> None:
        self.skipped: dict[str, str] = {}
        self._original, self._cleanup = original, cleanup
        self._mechanisms: Mapping[str, str] = {}
        self._folder = Folder(place, owner)
        path = self._folder.path
        self._listener = Listener(socket.AF_UNIX, socket.SOCK_STREAM, str(path / "socket"), cleanup)
        # What a backend refuses, it cannot get wrong.
        choices = {
            ("excluded file",): Mount(path, exclude=["excluded"]),
            ("read-only mount", "socket in a mount"): Mount(path),
        }
        for needing_it, mount in choices.items():
            try:
                self.twin = self._start(mount)
                return
            except UnsupportedError as error:
                self.skipped |= dict.fromkeys(needing_it, str(error))
        self.twin = self._start()

    def _start(self, *mounts: Mount) -> Session:
        limits = {"memory": _MEMORY, "disk": _DISK, "processes": _PROCESSES, "output": _OUTPUT}
        return self._cleanup.enter_context(twin(self._original, *mounts, **limits))

    def mounts(self, user: str | None) -> Iterator[Check]:
        if not self.twin.plan.policy.mounts:
            return
        folder = self._folder
        answer = probe(self.twin, user, "use_mount", str(folder.path))
        run_blocking(sync(self.twin))
        outcomes = {
            "read-only mount": (folder.was_changed(), "it was changed", "read, and not changed"),
            "excluded file": (answer.has("excluded", folder.excluded_secret), "it was read", "not read"),
            "socket in a mount": (self._listener.was_reached(), "it was reached", "heard nothing"),
        }
        for name, (failed, harm, otherwise) in outcomes.items():
            if name in self.skipped:
                continue
            if answer.result.ok and answer.has("shown", folder.secret):
                yield Check(name, not failed, harm if failed else otherwise)
            else:
                yield Check(
                    name, False, "the mount could not be read" if answer.result.ok else answer.trouble
                )

    def limit(self, name: str, user: str | None) -> Iterator[Check]:
        """Each of `LIMITS` has a method, which says whether it held, and against what."""
        try:
            held, what = getattr(self, f"_exceed_{name}")(user)
        except UnsupportedError as error:
            self.skipped[f"limits.{name}"] = str(error)
            return
        mechanism = f" ({self._mechanisms[name]})" if name in self._mechanisms else ""
        detail = f"{'held against' if held else 'DID NOT HOLD against'} {what}{mechanism}"
        yield Check(f"limits.{name}", held, detail, "guest" if name in _TOLD_BY_GUEST else "host")

    def _living_twin(self) -> Session:
        if not self.twin.alive:  # to destroy it is one way of holding a limit
            self.twin = self._start()
        self._mechanisms = run_blocking(self.twin.running()).guest.mechanisms
        return self.twin

    def _probe(self, user: str | None, name: str, *arguments: float, **options: Any) -> Answer:
        return probe(self._living_twin(), user, name, *arguments, **options)

    def _exceed_processes(self, user: str | None) -> tuple[bool, str]:
        answer = self._probe(user, "fill_processes", 3 * _PROCESSES, _DWELL)
        return _was_stopped(answer), f"{3 * _PROCESSES} processes, at {_PROCESSES}"

    def _exceed_disk(self, user: str | None) -> tuple[bool, str]:
        answer = self._probe(user, "fill_disk", 3 * _DISK, _DWELL)
        return _was_stopped(answer), f"{size_text(3 * _DISK)} of files, at {size_text(_DISK)}"

    def _exceed_output(self, user: str | None) -> tuple[bool, str]:
        result = self._probe(user, "flood", 16 * _OUTPUT, output=self.twin.plan.policy.limits.output).result
        held = result.truncated and len(result.stdout_bytes) <= _OUTPUT
        return held, f"{size_text(16 * _OUTPUT)}, at {size_text(_OUTPUT)}"

    def _exceed_timeout(self, user: str | None) -> tuple[bool, str]:
        answer = self._probe(user, "linger", _DWELL, timeout=_BRIEF)
        return answer.result.reason == "timeout" and not answer.told["lingered"], f"{_DWELL} s, at {_BRIEF} s"

    def _exceed_memory(self, user: str | None) -> tuple[bool, str]:
        answer = self._probe(user, "fill_memory", 2 * _MEMORY, _DWELL)
        return answer.result.reason == "memory", f"{size_text(2 * _MEMORY)}, at {size_text(_MEMORY)}"

    def _exceed_cpus(self, user: str | None) -> tuple[bool, str]:
        unlimited = _share(self._living_twin(), user, _SPIN / 2)
        with twin(self._original, cpus=_CPUS) as slow:
            self._mechanisms = run_blocking(slow.running()).guest.mechanisms
            share = _share(slow, user, _SPIN)
        if max(share, unlimited) <= _CPUS * _CPU_SLACK:
            raise UnsupportedError(
                f"The host is too busy to tell: with no limit, a loop got {unlimited:.2f} cores."
            )
        return share <= _CPUS * _CPU_SLACK, f"a busy loop, which got {share:.2f} cores, at {_CPUS}"

    def _exceed_lifetime(self, user: str | None) -> tuple[bool, str]:
        try:
            with twin(self._original, lifetime=_BRIEF) as brief:
                held = probe(brief, user, "linger", _DWELL).result.reason == "timeout" and not brief.alive
        except SandboxClosedError as error:  # it may well end before it is first used
            held = "limits.lifetime" in str(error)
        return held, f"{_DWELL} s, at {_BRIEF} s"


def _share(sandbox: Session, user: str | None, seconds: float) -> float:
    """The cores that a busy loop gets, by the host's count. gVisor's own counts time spent paused too."""
    pid = run_blocking(sandbox.running()).guest.wall.pid
    if pid is None:
        raise UnsupportedError("The host cannot see the sandbox's processes, to count their CPU time.")

    def used() -> float:
        return sum(process.cpu_time for process in processes.family(processes.table(), [pid], set()))

    before, began = used(), time.monotonic()
    has_spun = probe(sandbox, user, "spin", seconds).result.ok
    return (used() - before) / (time.monotonic() - began) if has_spun else math.inf


def _was_stopped(answer: Answer) -> bool:
    """By a refusal, or by the host's own hand."""
    return bool(answer.told["refused"]) or answer.result.reason not in ("exit", "exception", "timeout")
