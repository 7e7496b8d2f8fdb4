"""What the host's /proc says of a process. This is read at every start, so it stays with plain bytes."""

from __future__ import annotations

import errno
import functools
import os
import re
from contextlib import ExitStack
from typing import NamedTuple

NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")

# One pattern for each file, since a loop over its lines would cost more than the kernel takes to write it.
_STATUS = re.compile(
    rb"Uid:(.*)\n(?:.*\n)*?Groups:(.*)\n[\0-\xff]*CapInh:(.*)\nCapPrm:(.*)\nCapEff:(.*)\n"
    rb"CapBnd:(.*)\n[\0-\xff]*NoNewPrivs:\t(.)\nSeccomp:\t(.)\n(?:Seccomp_filters:(.*))?"
)
_TMPFS_SIZE = re.compile(r" - tmpfs \S+ \S*,size=(\d+)k")
_PROCESS_LIMIT = re.compile(rb"Max processes +\S+ +(\d+)")
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Status(NamedTuple):
    """The ids are as the reader's user namespace names them. `capabilities` are those that it can use."""

    uids: frozenset[int]
    has_groups: bool
    capabilities: int
    no_new_privs: bool
    filters: int
    bounding: int = 0


class MountTable:
    """By mount point beneath `root`. Of several on one point, the last is the one that shows."""

    def __init__(self, mountinfo: bytes = b"", root: str = "") -> None:
        self._root = root
        rows = (line.split(" ", 5) for line in os.fsdecode(mountinfo).split("\n")[:-1])
        self._rows = {row[4]: row[5] for row in rows}
        if b"\\" in mountinfo:
            self._rows = {unescape(point): rest for point, rest in self._rows.items()}

    def options(self, path: str) -> str:
        """The mount's own, then its file system's. They are empty if nothing is mounted there."""
        return self._rows.get(self._root + path, "")

    def is_read_only(self, path: str) -> bool:
        return self._rows.get(self._root + path, "").startswith("ro")

    def tmpfs_size(self, path: str) -> int | None:
        size = _TMPFS_SIZE.search(self.options(path))
        return int(size[1]) * 1024 if size else None


def unescape(point: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), point)


class HostProcess:
    """It is held by a descriptor, so a later process with the same number is never taken for it."""

    def __init__(self, pid: int, cleanup: ExitStack, directory: str | None = None) -> None:
        self.pid = pid
        self._fd = os.open(directory or f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, self._fd)

    def through_own_proc(self, cleanup: ExitStack) -> HostProcess:
        """The same process in its own PID namespace's /proc, which shows it even when it is not dumpable."""
        inside = self.read("status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1]
        return HostProcess(self.pid, cleanup, f"/proc/self/fd/{self._fd}/root/proc/{int(inside)}")

    def read(self, name: str) -> bytes:
        fd = os.open(name, os.O_RDONLY, dir_fd=self._fd)
        try:
            content = b""
            while chunk := os.read(fd, 65536):
                content += chunk
            return content
        finally:
            os.close(fd)

    def status(self) -> Status:
        content = self.read("status")
        # The name comes first, and is the process's to choose, but the kernel escapes a newline in it.
        fields = _STATUS.match(content, content.find(b"\nUid:") + 1)
        if not fields:
            raise OSError(errno.ENOTSUP, "its status says nothing of seccomp")
        uids, groups, inheritable, permitted, effective, bounding, no_new_privs, mode, filters = (
            fields.groups()
        )
        return Status(
            frozenset(map(int, uids.split())),
            bool(groups.strip()),
            int(inheritable, 16) | int(permitted, 16) | int(effective, 16),
            no_new_privs == b"1",
            int(filters or mode == b"2"),
            int(bounding, 16),
        )

    def own_namespaces(self) -> dict[str, int]:
        """The inode of each namespace that it does not share with the caller. It has to be dumpable."""
        callers = _callers_namespaces(os.getpid())
        links = {kind: os.readlink(f"ns/{kind}", dir_fd=self._fd) for kind in callers}
        return {kind: int(link[len(kind) + 2 : -1]) for kind, link in links.items() if link != callers[kind]}

    def id_map(self, name: str) -> list[list[int]]:
        return [[int(word) for word in line.split()] for line in self.read(name).splitlines()]

    def mounts(self, root: str = "") -> MountTable:
        return MountTable(self.read("mountinfo"), root)

    def process_limit(self) -> int | None:
        """The hard RLIMIT_NPROC."""
        limit = _PROCESS_LIMIT.search(self.read("limits"))
        return int(limit[1]) if limit else None

    def label(self) -> str | None:
        """Its AppArmor profile or SELinux context, or None where no such module is active."""
        for name in ("attr/apparmor/current", "attr/current"):
            try:
                return self.read(name).decode(errors="replace").strip("\0\n") or None
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOENT, errno.EOPNOTSUPP):
                    raise
        return None


@functools.cache
def _callers_namespaces(pid: int) -> dict[str, str]:
    """Only of the kinds that this kernel has."""
    paths = {kind: f"/proc/self/ns/{kind}" for kind in NAMESPACES}
    return {kind: os.readlink(path) for kind, path in paths.items() if os.path.lexists(path)}


@functools.cache
def hides_processes() -> bool:
    """Whether /proc is mounted with `hidepid`, as systemd's ProtectProc does."""
    with ExitStack() as cleanup:
        return "hidepid=" in HostProcess(os.getpid(), cleanup).mounts().options("/proc")


def family(pid: int) -> list[int]:
    """`pid` and its living descendants, parents first."""
    from ..shared import processes  # not on every OS

    table = processes.table()
    first = [process.pid for process in table.values() if process.parent == pid]
    return [pid, *(process.pid for process in processes.family(table, first, set()) if process.running)]


def children(pid: int) -> list[int]:
    from ..shared import processes

    if not os.path.exists("/proc/thread-self/children"):  # a kernel option
        return [process.pid for process in processes.table().values() if process.parent == pid]
    lists = (processes.read(f"/proc/{pid}/task/{task}/children") for task in os.listdir(f"/proc/{pid}/task"))
    return [int(child) for listed in lists for child in listed.split()]
