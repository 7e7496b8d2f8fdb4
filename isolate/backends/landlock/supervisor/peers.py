"""Keeping signals, scheduling and connections among the sandbox's own processes."""

from __future__ import annotations

import errno
import os
import struct

from ....linux.process_tree import ProcessTree
from ....shared import processes
from ....shared.c_modules import socket
from .notify import AT_FDCWD, Call, lies_in, refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Each call, and which of its arguments names the process.
_TARGETS = {
    **dict.fromkeys(("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "kill", "prlimit64"), 0),
    **dict.fromkeys(("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"), 0),
    "setpriority": 1,
    "ioprio_set": 1,
    "fcntl": 2,
}
_EVERY_PROCESS = -1
_LONGEST_ADDRESS = 110


class NotYet(Exception):
    """The call would block. It is to be tried again."""


class Processes:
    def __init__(self, family: ProcessTree) -> None:
        self._family = family

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        judges = {name: self._judge(index) for name, index in _TARGETS.items()}
        return {**judges, "setsid": Call.proceed, "setpgid": Call.proceed}

    def _judge(self, index: int) -> Callable[[Call], None]:
        def judge(call: Call) -> None:
            target = call.integer(index)
            if not self._is_own(target):
                raise refusal(errno.EPERM if target == _EVERY_PROCESS else errno.ESRCH)
            call.proceed()

        return judge

    def _is_own(self, target: int) -> bool:
        """Zero is the caller or its group. A group keeps to one session, and the sandbox's are its own."""
        if target >= 0:
            return target == 0 or self._family.includes(target)
        groups = {process.group for process in self._family.table().values()}
        return target != _EVERY_PROCESS and -target in groups


class Sockets:
    """The address could change after it was read, so the caller's socket is swapped for one of ours."""

    def __init__(self, top: str) -> None:
        self._top = top

    def connect(self, call: Call) -> None:
        fd, size = call.integer(0), call.integer(2)
        if not 2 < size <= _LONGEST_ADDRESS:
            raise refusal(errno.EINVAL)
        address = call.data(1, size)
        path = address[2:].partition(b"\0")[0]
        if address[:2] != struct.pack("H", socket.AF_UNIX) or not path:
            raise refusal(errno.EACCES)  # an abstract name does not tell whose it is
        if not os.readlink(call.find(fd, None)).startswith("socket:"):
            raise refusal(errno.ENOTSOCK)
        name = call.find(AT_FDCWD, os.fsdecode(path))
        if not lies_in(name, [self._top]):
            raise refusal(errno.EACCES)
        facts = processes.read(f"/proc/{call.thread}/fdinfo/{fd}").partition(b"flags:")[2].split()
        if not facts:
            raise refusal(errno.EBADF)
        flags = int(facts[0], 8)
        ours = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            code = ours.connect_ex(name)
            if code == errno.EAGAIN and not flags & os.O_NONBLOCK:
                raise NotYet
            if not code:
                os.set_blocking(ours.fileno(), not flags & os.O_NONBLOCK)
                call.replace(fd, ours.fileno(), flags)
        finally:
            ours.close()
        call.finish(code)
