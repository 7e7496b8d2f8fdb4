"""The process table, read from /proc. The host's watchdog reads a sandbox's /proc with it too."""

from __future__ import annotations

import os
import time

from .c_modules import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_WAVES_BEFORE_STOPPING = 3


class Process:
    def __init__(self, pid: int, stat: bytes) -> None:
        # The name is the process's to choose, and may itself hold a bracket.
        fields = stat.rpartition(b")")[2].split()
        self.pid = pid
        self.parent = int(fields[1])
        self.group = int(fields[2])
        self.started = int(fields[19])
        self.threads = int(fields[17])
        # A leader that has exited shows as a zombie while its other threads run on.
        self.running = fields[0] not in (b"Z", b"X") or self.threads > 1
        self.stopped = fields[0] == b"T"
        self.cpu_time = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND
        self.resident = int(fields[21]) * PAGE_SIZE


class PidList:
    """The names in /proc. A listing is used again while the kernel says that it has allotted no pid since."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._last_pid = b""
        self._is_settled = False
        try:
            self._counter = os.open("/proc/sys/kernel/ns_last_pid", os.O_RDONLY)
        except OSError:  # not every kernel has it, nor does every wall show it
            self._counter = -1

    def names(self) -> list[str]:
        """Some may be of processes that have gone."""
        last_pid = os.pread(self._counter, 16, 0) if self._counter >= 0 else b""
        is_same = last_pid == self._last_pid != b""
        # A process gets its pid before it shows in /proc, so the first listing after a change is not kept.
        if not (is_same and self._is_settled):
            self._names = os.listdir("/proc")
        self._last_pid, self._is_settled = last_pid, is_same
        return self._names


def read(path: str, proc: int | None = None) -> bytes:
    """Read a small file of /proc. It is empty if the process has gone, or may not be looked at."""
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=proc)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
    try:
        return os.read(fd, 4096)
    except (ProcessLookupError, PermissionError):
        return b""
    finally:
        os.close(fd)


def table(proc: int | None = None, skipped: Iterable[str] = (), listings: int = 1) -> dict[int, Process]:
    """Every process in /proc, or in the procfs that `proc` is a descriptor of.

    Where /proc is the host's, the wall lets the agent read only the entries of its own descendants.
    One listing misses a process that hands over to its child while it is read. More catch up with it.
    """
    prefix = "/proc/" if proc is None else ""
    found = {}
    seen = set(skipped)
    for _ in range(listings):
        names = [name for name in os.listdir("/proc" if proc is None else proc) if name not in seen]
        if not names:
            break
        seen.update(names)
        for name in filter(str.isdigit, names):
            if stat := read(f"{prefix}{name}/stat", proc):
                found[int(name)] = Process(int(name), stat)
    return found


def family(processes: dict[int, Process], roots: list[int], spared: set[int]) -> list[Process]:
    """`roots` and their descendants, parents first, without the branches that begin at a `spared` one."""
    children: dict[int, list[int]] = {}
    for process in processes.values():
        children.setdefault(process.parent, []).append(process.pid)
    found: dict[int, Process] = {}
    waiting = [pid for pid in roots if pid in processes]
    while waiting:
        pid = waiting.pop()
        if pid not in found:
            found[pid] = processes[pid]
            waiting += [child for child in children.get(pid, ()) if child not in spared]
    return list(found.values())


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):  # it has gone, and its number may now be a stranger's
        pass


def kill_all(select: Callable[[], list[int]], leader: int) -> None:
    """Kill until `select` finds nothing. `leader`, if there is one, is to survive.

    If new processes keep coming, all are stopped first, `leader` too, or each death would let another fork.
    That is a last resort: gVisor hangs up on a whole group when one member exits while another is stopped.
    """
    seen: set[int] = set()
    waves = 0
    spared = [leader] if leader else []
    while victims := select():
        is_new = not seen.issuperset(victims)
        seen.update(victims)
        waves += is_new
        if is_new and waves > _WAVES_BEFORE_STOPPING:
            for pid in spared + victims:
                send(pid, signal.SIGSTOP)
        else:
            for pid in victims:
                send(pid, signal.SIGKILL)
            time.sleep(0.001)
    for pid in spared if waves > _WAVES_BEFORE_STOPPING else ():
        send(pid, signal.SIGCONT)
