"""What the host's /proc says of a process. This is read at every start, so it stays with plain bytes."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from contextlib import ExitStack
from typing import NamedTuple

NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")

_STATUS = re.compile(rb"\n(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp|Seccomp_filters):(.*)")
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Status(NamedTuple):
    """The ids are as the reader's user namespace names them. `capabilities` are those that it can use."""

    uids: frozenset[int]
    gids: frozenset[int]
    groups: tuple[int, ...]
    capabilities: int
    bounding: int
    no_new_privs: bool
    filters: int


class HostMount(NamedTuple):
    """`details` are the file system's type, source and options."""

    writable: bool
    details: str

    @property
    def tmpfs_size(self) -> int | None:
        size = re.match(r"tmpfs .*,size=(\d+)k", self.details)
        return int(size[1]) * 1024 if size else None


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
        fields = dict(_STATUS.findall(self.read("status")))
        is_filtered = int(fields.get(b"Seccomp", 0)) == 2
        return Status(
            frozenset(map(int, fields[b"Uid"].split())),
            frozenset(map(int, fields[b"Gid"].split())),
            tuple(map(int, fields[b"Groups"].split())),
            int(fields[b"CapPrm"], 16) | int(fields[b"CapEff"], 16) | int(fields[b"CapInh"], 16),
            int(fields[b"CapBnd"], 16),
            bool(int(fields.get(b"NoNewPrivs", 0))),
            int(fields.get(b"Seccomp_filters", is_filtered)),
        )

    def own_namespaces(self) -> dict[str, int]:
        """The inode of each namespace that it does not share with the caller. It has to be dumpable."""
        found = {}
        for kind in NAMESPACES:
            with contextlib.suppress(FileNotFoundError):  # a kernel built without that kind
                link = os.readlink(f"ns/{kind}", dir_fd=self._fd)
                if link != os.readlink(f"/proc/self/ns/{kind}"):
                    found[kind] = int(link[len(kind) + 2 : -1])
        return found

    def id_map(self, name: str) -> list[list[int]]:
        return [[int(word) for word in line.split()] for line in self.read(name).splitlines()]

    def mounts(self) -> dict[str, HostMount]:
        """By mount point, of which the last one mounted is the one that shows."""
        found = {}
        for line in os.fsdecode(self.read("mountinfo")).split("\n")[:-1]:
            point, rest = line.split(" ", 5)[4:]
            if "\\" in point:
                point = _ESCAPE.sub(lambda match: chr(int(match[1], 8)), point)
            found[point] = HostMount(rest.startswith("rw"), rest.partition(" - ")[2])
        return found

    def process_limit(self) -> int | None:
        """The hard RLIMIT_NPROC."""
        limit = re.search(rb"Max processes +\S+ +(\d+)", self.read("limits"))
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
def hides_processes() -> bool:
    """Whether /proc is mounted with `hidepid`, as systemd's ProtectProc does."""
    with ExitStack() as cleanup:
        proc = HostProcess(os.getpid(), cleanup).mounts().get("/proc")
    return proc is not None and "hidepid=" in proc.details


def family(pid: int) -> list[int]:
    """`pid` and its living descendants, parents first."""
    from ..guest import processes  # not on every OS

    table = processes.table()
    first = [process.pid for process in table.values() if process.parent == pid]
    return [pid, *(process.pid for process in processes.family(table, first, set()) if process.running)]


def children(pid: int) -> list[int]:
    from ..guest import processes

    if not os.path.exists("/proc/thread-self/children"):  # a kernel option
        return [process.pid for process in processes.table().values() if process.parent == pid]
    lists = (processes.read(f"/proc/{pid}/task/{task}/children") for task in os.listdir(f"/proc/{pid}/task"))
    return [int(child) for listed in lists for child in listed.split()]
