"""A file as a block device, and a file system on that. Neither has a name that could be left behind."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from ..shared import libc

CONTROL = "/dev/loop-control"

_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LO_FLAGS_AUTOCLEAR, _LO_FLAGS_DIRECT_IO = 4, 16
# struct loop_config: the file, the block size, and the flags of its loop_info64.
_CONFIG = struct.Struct("II52xI240x")
_SECTOR = 512
_MOST_TRIES = 1000
_SECONDS_TO_DETACH = 2

_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_CLOEXEC = 1
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_ATTR_NOSUID_NODEV = 2 | 4
_EXT4_IOC_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2


def attach(path: str, cleanup: ExitStack) -> str:
    """Return the device's path. It is detached once `cleanup` has closed and nothing has it mounted."""
    with open(CONTROL, "r+b", buffering=0) as control, open(path, "r+b", buffering=0) as file:
        # Without direct I/O, each page would be cached twice. A kernel that cannot have it drops the flag.
        config = _CONFIG.pack(file.fileno(), _SECTOR, _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO)
        for _ in range(_MOST_TRIES):
            device = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
            with ExitStack() as attempt:
                fd = os.open(device, os.O_RDWR)
                attempt.callback(os.close, fd)
                try:
                    fcntl.ioctl(fd, _LOOP_CONFIGURE, config)
                except OSError as error:
                    if error.errno == errno.EBUSY:  # another process was quicker
                        continue
                    raise
                cleanup.push(attempt.pop_all())
                return device
    raise OSError(errno.EBUSY, "No loop device stays free")


def await_detached(device: str, path: str) -> None:
    """Another process may let go of the mount a moment after us. A fork of ours may hold it for longer."""
    deadline = time.monotonic() + _SECONDS_TO_DETACH
    with contextlib.suppress(OSError):
        backing = Path("/sys/block", os.path.basename(device), "loop/backing_file")
        while backing.read_bytes().startswith(os.fsencode(path)) and time.monotonic() < deadline:
            time.sleep(0.002)


def mount_ext4(device: str, flags: Iterable[str], cleanup: ExitStack) -> int:
    """A detached mount. When `cleanup` closes, what has not been written to the device yet is dropped."""
    context = libc.call("syscall", _FSOPEN, b"ext4", _CLOEXEC, doing="find ext4")
    try:
        libc.call("syscall", _FSCONFIG, context, _SET_STRING, b"source", device.encode(), 0)
        for flag in flags:
            libc.call("syscall", _FSCONFIG, context, _SET_FLAG, flag.encode(), None, 0, doing=f"set {flag}")
        libc.call("syscall", _FSCONFIG, context, _CREATE, None, None, 0, doing=f"mount {device}")
        tree = libc.call("syscall", _FSMOUNT, context, _CLOEXEC, _ATTR_NOSUID_NODEV, doing=f"mount {device}")
    finally:
        os.close(context)
    cleanup.callback(os.close, tree)
    top = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=tree)
    cleanup.callback(os.close, top)
    cleanup.callback(_shut_down, top)
    return tree


def _shut_down(top: int) -> None:
    with contextlib.suppress(OSError):  # it only saves time
        fcntl.ioctl(top, _EXT4_IOC_SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
