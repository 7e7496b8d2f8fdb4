"""Measuring, pausing and killing a sandbox's processes from outside, with no cgroup."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from contextlib import ExitStack

from ..shared import libc, processes
from ..shared.c_modules import signal
from .process_tree import ProcessTree

# A process can make its list of mappings very long. What is not read of it stays counted twice.
_MOST_MAPPING_TEXT = 8 * 1024 * 1024
_MOST_KILLED_TOGETHER = 8
# For `storage`, where the files take no memory.
ON_DISK = -1


def kilobyte_fields(text: bytes, *names: bytes) -> int | None:
    """The sum, in bytes, of some `Name: N kB` lines of a /proc file; None if it has none of them."""
    text, total = b"\n" + text, None
    for name in names:  # far quicker than going through the lines, and this runs for every idle sandbox
        if rest := text.partition(b"\n" + name)[2]:
            total = (total or 0) + int(rest.split(None, 1)[0]) * 1024
    return total


class Meter:
    """For a PID namespace. `root` is a descriptor of its root directory, which has its /proc mounted.

    The watchdog's process makes its own copy, from the class, `root` and `arguments()`.
    """

    # Whether the processes are the code's own, rather than those of a runtime around it.
    sees_workload = True

    def __init__(self, root: int, cleanup: ExitStack, *, agent: int = 1, storage: int | None = None) -> None:
        self.root = root
        self._agent = agent
        self._storage = storage
        self._paused: dict[int, None] = {}
        cleanup.callback(self._close)

    @functools.cached_property
    def proc(self) -> int:
        """Opened on first use, since the caller of a sandbox in a cgroup never needs it."""
        return os.open("proc", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.root)

    def _close(self) -> None:
        if "proc" in vars(self):
            os.close(self.proc)
        self.proc = -1

    def arguments(self) -> dict[str, int | None]:
        return {"agent": self._agent, "storage": self._storage}

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir(self.proc) if name.isdigit()]

    def memory_in_use(self, limit: int) -> int:
        """The processes' memory, and the files on the root's own file system.

        The figure is rough while it is below `limit`. Take the first before any code has run.
        """
        if self._storage == ON_DISK:
            return self.process_memory(enough=limit)
        storage = os.statvfs(self.root)
        if self._storage is None:
            self._storage = self._device_of_storage(storage)
        files = (storage.f_blocks - storage.f_bfree) * storage.f_frsize
        used = files + self.process_memory(enough=limit - files)
        return used - min(files, self._mapped_files()) if used > limit else used

    def _device_of_storage(self, storage: os.statvfs_result) -> int:
        """The root's own number would not do, where that is an overlay. 0 if it cannot be told."""
        try:
            path = f"/proc/self/fd/{self.root}/dev/shm"
            return os.stat(path).st_dev if os.statvfs(path)[:4] == storage[:4] else 0
        except (FileNotFoundError, PermissionError):
            return 0

    def _mapped_files(self) -> int:
        """What the processes have mapped of the storage's files, such as POSIX shared memory."""
        assert self._storage is not None
        device = b"%02x:%02x" % (os.major(self._storage), os.minor(self._storage))
        total, room = 0, _MOST_MAPPING_TEXT
        for pid in self.pids() if self._storage else ():
            if not kilobyte_fields(processes.read(f"{pid}/status", self.proc), b"RssShmem:"):
                continue
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                with open(f"/proc/self/fd/{self.proc}/{pid}/smaps", "rb") as file:
                    text = file.read(room)
                room -= len(text)
                # Each mapping ends with this line. A file's name may hold anything but a line's end.
                for mapping in text.split(b"\nVmFlags:")[:-1]:
                    head = mapping.partition(b"\nSize:")[0].rpartition(b"\n")[2]
                    if head.split()[3] == device:
                        copied = kilobyte_fields(mapping, b"Anonymous:") or 0
                        total += max(0, (kilobyte_fields(mapping, b"Pss:") or 0) - copied)
        return total

    def excuse_runtime(self) -> int:
        """Leave out for good what a runtime took for itself between the last two looks, and return it."""
        return 0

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
        self._paused |= dict.fromkeys(running)
        self._signal(running, signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(list(self._paused)[::-1], signal.SIGCONT)
        self._paused = {}

    def kill_largest(self) -> None:
        """As a kernel would for lack of memory. The agent is spared."""
        table = self.table().values()
        if candidates := [process for process in table if process.running and process.pid != self._agent]:
            self._signal([max(candidates, key=lambda process: process.resident).pid], signal.SIGKILL)

    def kill_together(self) -> None:
        """For a quicker end. The kernel would free the agent's memory first, and then kill the others."""
        with contextlib.suppress(OSError):
            self._signal(self.pids()[:_MOST_KILLED_TOGETHER], signal.SIGKILL)

    def _signal(self, pids: list[int], number: int) -> None:
        if pids and os.access("self", os.F_OK, dir_fd=self.proc) and os.getpid() in self.pids():
            raise OSError(errno.EPERM, "The sandbox's /proc is the caller's own, so nothing is signalled")
        for pid in pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                fd = self.open(pid)
                try:
                    libc.pidfd_send_signal(fd, number)
                finally:
                    os.close(fd)


class TreeMeter(Meter):
    """For a sandbox with no /proc of its own: the host's, cut down to the descendants of `ancestor`.

    `agent` is one of them, or else `ancestor` itself, which then counts too.
    """

    def __init__(self, root: int, cleanup: ExitStack, *, agent: int, ancestor: int) -> None:
        super().__init__(root, cleanup, agent=agent)
        self._ancestor = ancestor

    @functools.cached_property
    def _family(self) -> ProcessTree:
        return ProcessTree(self.proc, self._ancestor, with_ancestor=self._agent == self._ancestor)

    def _close(self) -> None:
        vars(self).pop("_family", None)  # it grows with the host's process table
        super()._close()

    def arguments(self) -> dict[str, int | None]:
        return {"agent": self._agent, "ancestor": self._ancestor}

    def memory_in_use(self, limit: int) -> int:
        """Its files are on the host's disk."""
        return self.process_memory(enough=limit)

    def pids(self) -> list[int]:
        return list(self.table())

    def table(self) -> dict[int, processes.Process]:
        return self._family.table()

    def open(self, pid: int) -> int:
        return self._family.open(pid)
