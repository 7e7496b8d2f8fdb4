"""One sandbox's group: its limits, its counters and its removal, in both cgroup versions."""

from __future__ import annotations

import errno
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress

from ...errors import PolicyError, SandboxError
from . import files

REMOVAL_SECONDS = 5.0

# The kernel refuses or wraps larger numbers, and no machine can reach these.
_MOST_BYTES = 2**62
_MOST_PROCESSES = 2**22
_MOST_CPUS = 2**16

# The errors of a group that was removed before, or during, an access.
_GONE = (errno.ENOENT, errno.ENODEV)


class Cgroup(ABC):
    """One sandbox's group, across every hierarchy it needs.

    It keeps no descriptor open, so one thread may poll it while another removes it.
    """

    mechanism: str
    _entrance: str
    _oom_counters: str

    def __init__(self, directories: Mapping[str, str]) -> None:
        """Describe a group by each controller's directory. `CgroupParent.create` makes it."""
        self._directories = directories
        self._oom_kills = 0
        self.paths: tuple[str, ...] = tuple(dict.fromkeys(directories.values()))
        self.holds: frozenset[str] = frozenset()

    def make(self, memory: int | None, processes: int | None, cpus: float | None) -> None:
        """Make the directories and set the limits, or leave nothing."""
        made = []
        holds = set()
        where = self._directories
        try:
            for path in self.paths:
                os.mkdir(path, 0o755)
                made.append(path)
            if memory is not None and "memory" in where:
                size = min(memory, _MOST_BYTES)
                if self._limit_memory(where["memory"], size):
                    holds.add("memory")
            if processes is not None and "pids" in where:
                files.write(where["pids"], "pids.max", min(processes, _MOST_PROCESSES))
                holds.add("processes")
            if cpus is not None and "cpu" in where and self._limit_cpu(where["cpu"], *_bandwidth(cpus)):
                holds.add("cpus")
        except BaseException:
            for path in made:
                os.rmdir(path)
            raise
        self.holds = frozenset(holds)

    def directory_of(self, controller: str) -> str | None:
        return self._directories.get(controller)

    def open_entrances(self) -> list[int]:
        """Open the files to which a single-threaded process writes b"0" to join. The caller closes them."""
        fds: list[int] = []
        try:
            for path in self.paths:
                fds.append(os.open(f"{path}/{self._entrance}", os.O_WRONLY | os.O_CLOEXEC))
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise
        return fds

    def oom_kills(self) -> int:
        """Count the processes that the kernel killed for lack of memory. The count outlives the group."""
        try:
            self._oom_kills = self._memory_counters().get("oom_kill", self._oom_kills)
        except OSError as error:
            # The count only explains a death, so calls and the removal go on without it.
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        return self._oom_kills

    def remove(self) -> None:
        """Kill what is left in the group and remove it. If that fails, it may be called again."""
        deadline = time.monotonic() + REMOVAL_SECONDS
        pause = 0.0005
        left = self.paths
        try:
            self.oom_kills()
            while left := tuple(path for path in left if not _remove_if_empty(path)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it still has processes {REMOVAL_SECONDS:g} s after SIGKILL")
                self._kill(left)
                time.sleep(pause)
                pause = min(pause * 2, 0.05)
        except OSError as error:
            raise SandboxError(
                f"Cannot remove the cgroup {', '.join(left)}: {error}.\n"
                "Remedy: see what blocks the processes in its cgroup.procs (a hung mount, say), "
                "then remove it with rmdir."
            ) from error

    def _memory_counters(self) -> dict[str, int]:
        if "memory" not in self._directories:
            return {}
        try:
            return files.counters(self._directories["memory"], self._oom_counters)
        except OSError as error:
            if error.errno in _GONE:
                return {}
            raise

    def _kill(self, paths: tuple[str, ...]) -> None:
        if "pids" in self._directories:
            with suppress(OSError):  # It only keeps forks from outrunning the signals.
                files.write(self._directories["pids"], "pids.max", 0)
        for path in paths:
            for directory, _, _ in os.walk(path):
                _kill_members(directory)

    @abstractmethod
    def _limit_memory(self, directory: str, size: int) -> bool:
        """Limit memory and swap together, and say whether that holds."""

    @abstractmethod
    def _limit_cpu(self, directory: str, quota: int, period: int) -> bool:
        """Allow `quota` microseconds in each `period`, and say whether that holds."""


class CgroupV1(Cgroup):
    mechanism = "cgroup v1"
    # A thread that moves only itself skips the global lock, and its wait for an RCU grace period.
    _entrance = "tasks"
    _oom_counters = "memory.oom_control"

    def _limit_memory(self, directory: str, size: int) -> bool:
        files.write(directory, "memory.limit_in_bytes", size)
        # A group inherits oom_kill_disable, under which it would hang at the limit.
        files.write(directory, "memory.oom_control", 0)
        if not files.write_if_present(directory, "memory.memsw.limit_in_bytes", size):
            # Swap is not counted here, so keep the group from being swapped out at its limit.
            files.write(directory, "memory.swappiness", 0)
        return True

    def _limit_cpu(self, directory: str, quota: int, period: int) -> bool:
        if not files.write_if_present(directory, "cpu.cfs_period_us", period):
            return False
        try:
            files.write(directory, "cpu.cfs_quota_us", quota)
        except OSError as error:
            # v1 refuses a quota above an ancestor's, and that tighter one binds this group too.
            if error.errno != errno.EINVAL:
                raise
        return True


class CgroupV2(Cgroup):
    mechanism = "cgroup v2"
    _entrance = "cgroup.procs"
    _oom_counters = "memory.events"

    def _limit_memory(self, directory: str, size: int) -> bool:
        files.write(directory, "memory.max", size)
        return files.write_if_present(directory, "memory.swap.max", 0) or not _host_has_swap()

    def _limit_cpu(self, directory: str, quota: int, period: int) -> bool:
        return files.write_if_present(directory, "cpu.max", f"{quota} {period}")

    def _kill(self, paths: tuple[str, ...]) -> None:
        try:
            files.write(paths[0], "cgroup.kill", 1)
        except OSError:  # Before Linux 5.14.
            super()._kill(paths)


def _bandwidth(cpus: float) -> tuple[int, int]:
    """Express a share of CPUs as a quota and a period, which the kernel wants between 1 ms and 1 s."""
    if not cpus >= 0.001:
        raise PolicyError(f"limits.cpus is {cpus}, but a cgroup cannot hold less than 0.001. Raise it.")
    period = 100_000 if cpus >= 0.01 else 1_000_000
    return round(min(cpus, _MOST_CPUS) * period), period


def _host_has_swap() -> bool:
    return os.path.exists("/proc/swaps") and files.read("/proc", "swaps").count("\n") > 1


def _remove_if_empty(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno == errno.EBUSY:
            # A runtime may have made groups of its own in ours.
            for directory, children, _ in os.walk(path, topdown=False):
                for child in children:
                    with suppress(OSError):
                        os.rmdir(f"{directory}/{child}")
            return False
        if error.errno not in _GONE:
            raise
    return True


def _kill_members(directory: str) -> None:
    try:
        pids = files.members(directory)
    except OSError as error:
        if error.errno in _GONE:
            return
        raise
    # Numbers are handed out in a cycle, so one that was just listed is not yet another process's.
    for pid in filter(None, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
