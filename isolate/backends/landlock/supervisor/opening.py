"""The sandbox's own part of /proc, /sys, /dev/pts, /dev/shm and /etc, which a Landlock rule cannot name.

This only ever adds to what Landlock allows, or words its refusal. Any other call proceeds, for it to judge.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct

from ....linux.process_tree import ProcessTree
from ....shared import libc, processes
from .notify import AT_FDCWD, Call, is_number, own_descriptor, refusal
from .settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Facts about the machine. The listing of /proc tells only numbers, which `stat` would tell too.
_MACHINE = {
    "/proc",
    *(f"/proc/{name}" for name in ("cpuinfo", "filesystems", "loadavg", "meminfo", "stat", "uptime")),
    *(f"/proc/{name}" for name in ("version", "vmstat", "sys/vm/overcommit_memory", "sys/vm/max_map_count")),
    *(f"/proc/sys/kernel/{name}" for name in ("osrelease", "ostype", "pid_max", "random/uuid")),
}
# Programs find these by /proc/self/cgroup, which here names a path of the host's. Some stop if they are shut.
_CGROUPS = "/sys/fs/cgroup/"
_LIMITS = {
    *("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    *("memory.max", "memory.high", "memory.limit_in_bytes", "memory.soft_limit_in_bytes"),
}
# Of a process's entries, `net` and the mount tables are really the host's, and the links need no help.
_WRITABLE = {"comm", "oom_score_adj"}
_READABLE = {
    *_WRITABLE,
    *("", "auxv", "cgroup", "cmdline", "environ", "fd", "fdinfo", "io", "limits", "maps", "mem", "oom_score"),
    *("smaps", "smaps_rollup", "stat", "statm", "status", "task", "wchan"),
}
_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_SHARED_MEMORY = "/dev/shm"
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECTORY
_NOT_JUST_READING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
_MOST_TERMINALS = 256
_TIOCGPTN = 0x80045430


class Opening:
    def __init__(
        self, family: ProcessTree, shared_memory: str, made_up: dict[str, str], settings: Settings
    ) -> None:
        self._family = family
        # Only we can make anything here, and we make only regular files.
        self._shared_memory = shared_memory
        self._made_up, self._settings = made_up, settings
        self._limits = {os.path.basename(p): text for p, text in made_up.items() if p.startswith(_CGROUPS)}
        self._terminals: dict[str, int] = {}

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        return {
            "open": lambda call: self._open(call, AT_FDCWD, 0),
            "openat": lambda call: self._open(call, call.integer(0), 1),
            "link": lambda call: self._in_shared_memory(call, os.link, 0, 1),
            "linkat": lambda call: self._in_shared_memory(call, os.link, 1, 3),
            "unlink": lambda call: self._in_shared_memory(call, os.unlink, 0),
            "unlinkat": lambda call: self._in_shared_memory(call, os.unlink, 1),
        }

    def _open(self, call: Call, directory: int, index: int) -> None:
        path, flags = _absolute(call, directory, index), call.integer(index + 1)
        fd = (
            self._stand_in(call, path, flags)
            if path.startswith(("/proc", "/sys/", "/dev/", "/etc/"))
            else None
        )
        if fd is None and path.startswith(("/etc/", "/usr/")) and not flags & _NOT_JUST_READING:
            fd = self._settings.open(call, path, flags)
        if fd is None:
            call.proceed()
        else:
            call.give(call.hold(fd), flags)

    def _stand_in(self, call: Call, path: str, flags: int) -> int | None:
        path = os.path.normpath(path)
        reads = flags & os.O_ACCMODE == os.O_RDONLY
        number = _STREAMS.get(path, own_descriptor(path))
        if number is not None:
            path = _target_of(call, number)
            return self._reopen_terminal(path, flags) if path in self._terminals else None
        if path in self._terminals:
            return self._reopen_terminal(path, flags)
        if path == "/dev/ptmx":
            return self._new_terminal(call, flags)
        if path in self._made_up and reads:
            return _holding(call, self._made_up[path])
        is_limit = path.startswith(_CGROUPS) and os.path.basename(path) in _LIMITS
        if is_limit and reads and os.path.basename(path) in self._limits:
            return _holding(call, self._limits[os.path.basename(path)])
        if (path in _MACHINE or is_limit) and reads:
            return os.open(path, flags & _KEPT_FLAGS)
        if own := self._own_shared_memory(path):
            call.confirm()
            return os.open(own, flags & (_KEPT_FLAGS | os.O_CREAT | os.O_EXCL | os.O_TRUNC), 0o600)
        return self._of_process(call, path, flags, reads) if path.startswith("/proc/") else None

    def _of_process(self, call: Call, path: str, flags: int, reads: bool) -> int | None:
        who, *names = path.split("/")[2:]
        if who in ("self", "thread-self"):
            names = ["task", str(call.thread), *names] if who == "thread-self" else names
            who = _process_of(call.thread)
        entry = names[2:] if len(names) > 1 and names[0] == "task" and is_number(names[1]) else names
        if len(entry) == 2 and entry[0] == "fdinfo":
            entry = entry[:1]
        if not is_number(who) or "/".join(entry) not in (_READABLE if reads else _WRITABLE):
            return None
        try:
            process = call.hold(self._family.open(int(who)))
        except ProcessLookupError:
            return None
        return os.open("/".join(names) or ".", flags & _KEPT_FLAGS | os.O_NOFOLLOW, dir_fd=process)

    def _new_terminal(self, call: Call, flags: int) -> int:
        for path, fd in list(self._terminals.items()):
            if not os.fstat(fd).st_nlink:
                os.close(self._terminals.pop(path))
        if len(self._terminals) >= _MOST_TERMINALS:
            raise refusal(errno.ENOSPC)
        master = call.hold(os.open("/dev/ptmx", flags & _KEPT_FLAGS | os.O_NOCTTY))
        path = f"/dev/pts/{struct.unpack('I', fcntl.ioctl(master, _TIOCGPTN, bytes(4)))[0]}"
        # The number goes to another terminal when this one is closed. This descriptor never does.
        fd = os.open(path, os.O_PATH)
        if path in self._terminals:
            os.close(self._terminals[path])
        self._terminals[path] = fd
        return os.dup(master)

    def _reopen_terminal(self, path: str, flags: int) -> int:
        return os.open(f"/proc/self/fd/{self._terminals[path]}", flags & _KEPT_FLAGS | os.O_NOCTTY)

    def _own_shared_memory(self, path: str) -> str | None:
        """Enough of /dev/shm for `sem_open` and `shm_open`."""
        directory, _, name = path.rpartition("/")
        is_plain = directory == _SHARED_MEMORY and name not in ("", ".", "..")
        return f"{self._shared_memory}/{name}" if is_plain else None

    def _in_shared_memory(self, call: Call, operation: Callable[..., None], *indexes: int) -> None:
        paths = [self._own_shared_memory(_absolute(call, AT_FDCWD, index)) for index in indexes]
        if all(paths):
            call.confirm()
            operation(*paths)
            call.finish()
        else:
            call.proceed()


def _absolute(call: Call, directory: int, index: int) -> str:
    """The path as far as it is quick to tell. Whatever goes wrong is the kernel's to report."""
    try:
        path = call.path(index)
    except OSError:
        return ""
    return path if path.startswith("/") or directory == AT_FDCWD else f"{_target_of(call, directory)}/{path}"


def _target_of(call: Call, fd: int) -> str:
    try:
        return os.readlink(f"/proc/{call.thread}/fd/{fd}")
    except OSError:
        return "."


def _process_of(thread: int) -> str:
    status = processes.read(f"/proc/{thread}/status")
    return status.partition(b"\nTgid:")[2].partition(b"\n")[0].strip().decode()


def _holding(call: Call, text: str) -> int:
    fd = call.hold(libc.memfd_create("made-up"))
    os.write(fd, os.fsencode(text))
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
