"""A sandbox's disk as a directory of the host's, for a caller who cannot have a loop device."""

from __future__ import annotations

import contextlib
import os
import socket
from contextlib import ExitStack

import attrs

from ....errors import UnsupportedError, printable
from ....linux import idmap
from ....plan import Difference, Plan
from ....shared import libc
from ...base import WATCHDOG, Guest
from . import place, watchdog_client

# So that one file which the kernel has stopped at the limit does not cost the whole sandbox.
_LEEWAY = 256 * 1024
_ROOM_PER_ENTRY = 4096
# The agent hands code to a new interpreter in a file.
_LEAST_FILE_SIZE = 1024 * 1024

_NOT_COVERED = (
    "A watchdog polls, so it lets a short burst pass, and then destroys the sandbox. It misses a deleted "
    "file that is only mapped, or whose holder hides it from /proc, and files that are moved as it looks."
)
_LARGEST_FILE = Difference(
    "largest_file",
    "No file can be larger than limits.disk, and the sandbox is destroyed if its files together are.",
    signs=("File too large", "File size limit exceeded"),
)


class Directory:
    """Make it before the launch, so that it goes after the sandbox. `owner` has the builder's host ids."""

    def __init__(self, plan: Plan, owner: tuple[int, int], cleanup: ExitStack) -> None:
        watchdog_client.watchdogs()
        self._plan = plan
        self.path, self._lock = place.make(plan.id, cleanup)
        self._after_sandbox = cleanup.enter_context(ExitStack())
        self._host = os.statvfs(self.path)
        if self._host.f_flag & os.ST_NOEXEC:
            raise UnsupportedError(
                f"storage: no program can run from {printable(self.path)}, which is mounted with noexec. "
                + place.MOVE_THE_CACHE
            )
        with contextlib.suppress(OSError):  # files would inherit it, and so ignore the umask
            os.removexattr(self.path, "system.posix_acl_default")
        # A namespace gives no power over a file whose group, as that of a set-gid parent, it does not map.
        os.chown(self.path, *owner)
        os.chmod(self.path, 0o700)

    def hold(self, guest: Guest) -> None:
        """Give it its watchdog. The agent has to be PID 1 of its namespace, and still dumpable."""
        plan, pid = self._plan, guest.wall.pid
        assert pid
        with ExitStack() as handed_over:
            fds = [libc.pidfd_open(pid)]
            handed_over.callback(os.close, fds[0])
            for name in ("root/proc", "ns/user"):
                fds.append(os.open(f"/proc/{pid}/{name}", os.O_RDONLY))
                handed_over.callback(os.close, fds[-1])
            line = watchdog_client.watchdogs().start(
                {
                    "path": self.path,
                    "limit": plan.storage_size,
                    "leeway": _LEEWAY + _ROOM_PER_ENTRY * len(plan.layout.entries),
                    "free": self._host.f_bfree * self._host.f_frsize,
                    "is_privileged": idmap.is_privileged(),
                },
                [self._lock, *fds],
                self._after_sandbox,
            )
        self._after_sandbox.callback(watchdog_client.wait_for, line)
        line.setblocking(False)
        guest.disk_fault = lambda: _verdict(line)
        guest.mechanisms = {**guest.mechanisms, "disk": WATCHDOG}
        # This bounds what can happen between two looks. Files in an "rw" mount may have any size.
        if not plan.reaches_host:
            guest.setup["largest_file"] = max(plan.storage_size, _LEAST_FILE_SIZE)
            guest.plan = attrs.evolve(plan, differences=(*plan.differences, _LARGEST_FILE))
        guest.wall = attrs.evolve(guest.wall, not_covered={**guest.wall.not_covered, "disk": _NOT_COVERED})


def _verdict(line: socket.socket) -> str:
    try:
        words = line.recv(1000, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return ""
    except OSError:
        words = b""
    return printable(words.decode(errors="replace")) or "the watchdog of its files has died"
