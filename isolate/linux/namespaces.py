"""Starting a process in new namespaces, and setting them up from inside."""

from __future__ import annotations

import ctypes
import fcntl
import os
import struct

from ..shared import libc
from ..shared.c_modules import signal, socket

CLONE_FILES = 0x400
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = libc.CLONE_NEWUSER
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

# The cgroup namespace comes later, once the process is in its cgroup.
SANDBOX = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS

_CLONE = {"x86_64": 56, "aarch64": 220}
ARCHITECTURES = tuple(_CLONE)

_SIOCSIFFLAGS = 0x8914
_IFF_UP_LOOPBACK_RUNNING = 0x1 | 0x8 | 0x40


def clone(flags: int) -> int:
    """`os.fork` into new namespaces, which saves the second fork that a PID namespace would take.

    Only for a single-threaded process: the C library's fork handlers do not run.
    """
    ctypes.pythonapi.PyOS_BeforeFork()
    pid = -1
    try:
        number = _CLONE[os.uname().machine]
        pid = libc.call("syscall", number, flags | signal.SIGCHLD, 0, 0, 0, 0, doing="create namespaces")
    finally:
        if pid == 0:
            ctypes.pythonapi.PyOS_AfterFork_Child()
        else:
            ctypes.pythonapi.PyOS_AfterFork_Parent()
    return pid


def bring_up_loopback() -> None:
    handle = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        fcntl.ioctl(handle.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP_LOOPBACK_RUNNING))
    finally:
        handle.close()


def set_names(hostname: str) -> None:
    libc.call("sethostname", hostname.encode(), len(hostname))
    libc.call("setdomainname", b"(none)", len(b"(none)"))
