"""Measuring and pausing the processes of a PID namespace from outside, where there is no cgroup."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
from contextlib import ExitStack

from ..shared import libc, processes


def kilobyte_fields(text: bytes, *names: bytes) -> int | None:
    """The sum, in bytes, of some `Name: N kB` lines of a /proc file; None if it has none of them."""
    text, total = b"\n" + text, None
    for name in names:  # far quicker than going through the lines, and this runs for every idle sandbox
        if rest := text.partition(b"\n" + name)[2]:
            total = (total or 0) + int(rest.split(None, 1)[0]) * 1024
    return total


class Meter:
    """`root` is a descriptor of the namespace's root directory, which has its /proc mounted."""

    def __init__(self, root: int, cleanup: ExitStack) -> None:
        self.proc = os.open("proc", os.O_RDONLY | os.O_DIRECTORY, dir_fd=root)
        cleanup.callback(os.close, self.proc)
        self._root = root
        self._paused: list[int] = []

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir(self.proc) if name.isdigit()]

    def memory_in_use(self, limit: int) -> int:
        """The processes' memory, and the files on the root's own file system."""
        storage = os.statvfs(self._root)
        files = (storage.f_blocks - storage.f_bfree) * storage.f_frsize
        return files + self.process_memory(enough=limit - files)

    def table(self) -> dict[int, processes.Process]:
        return processes.table(self.proc)

    def open(self, pid: int) -> int:
        return os.open(str(pid), os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.proc)

    def process_memory(self, enough: int) -> int:
        """Memory that processes hold, not counting files. The figure is rough while it is below `enough`."""
        pids = self.pids()
        rough = sum(map(self._resident, pids))
        # Forks share pages, which the quick figure counts once for each.
        return rough if rough < enough else sum(map(self._share, pids))

    def _resident(self, pid: int) -> int:
        status = processes.read(f"{pid}/status", self.proc)
        return kilobyte_fields(status, b"RssAnon:", b"RssShmem:", b"VmSwap:") or self._of_threads(pid)

    def _share(self, pid: int) -> int:
        """If it cannot be read, the process is looked at afresh: it may have exited since the quick look."""
        rollup = processes.read(f"{pid}/smaps_rollup", self.proc)
        return kilobyte_fields(rollup, b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:") or self._resident(pid)

    def _of_threads(self, pid: int) -> int:
        """A process whose first thread has exited shows its memory only through the others."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for thread in os.listdir(f"/proc/self/fd/{self.proc}/{pid}/task")[1:2]:
                status = processes.read(f"{pid}/task/{thread}/status", self.proc)
                return kilobyte_fields(status, b"RssAnon:", b"RssShmem:", b"VmSwap:") or 0
        return 0

    def cpu_time(self) -> float:
        return sum(process.cpu_time for process in self.table().values())

    def pause(self) -> None:
        """Parents stop first and go on last, so that a shell does not see its job stopped."""
        running = sorted(pid for pid, process in self.table().items() if not process.stopped)
        self._paused += running
        self._signal(running, signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(self._paused[::-1], signal.SIGCONT)
        self._paused = []

    def _signal(self, pids: list[int], number: int) -> None:
        if pids and os.getpid() in self.pids() and os.access("self", os.F_OK, dir_fd=self.proc):
            raise OSError(errno.EPERM, "The sandbox's /proc is the caller's own, so nothing is signalled")
        for pid in pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                fd = self.open(pid)
                try:
                    libc.pidfd_send_signal(fd, number)
                finally:
                    os.close(fd)
