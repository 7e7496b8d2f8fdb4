"""Lets the code rename an image's directories, as `git mv` does.

Linux's overlay refuses that with EXDEV, unless the host's root has mounted it. So each rename waits for the
agent. If its source is such a directory, a worker first rebuilds that in the writable layer. The call then
goes on as it was made. Nothing is allowed or refused here, so a path may well change meanwhile.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys

from ..shared import libc, processes, trees
from . import rename_filter, workload
from .loop import READ

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from .job import Context

    T = TypeVar("T")

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_PR_GET_PDEATHSIG = 2
_AT_FDCWD, _PATH_MAX = -100, 4096


def assist(context: Context) -> None:
    if rename_filter.listener is not None:
        Renames(context, rename_filter.listener)


class Renames:
    def __init__(self, context: Context, listener: int) -> None:
        self._context, self._listener = context, listener
        self._root = os.stat("/").st_dev
        self._plain_rename = rename_filter.RENAME.get(os.uname().machine)
        sys.dont_write_bytecode = True  # that takes a rename, for which the agent would wait on itself
        context.loop.watch(listener, READ, self._on_call)

    def _on_call(self) -> None:
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self._listener, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return  # it was given up meanwhile
        id, thread, _, number, _, _, first, second, *_ = _NOTIFICATION.unpack(buffer)
        directory, address = (_AT_FDCWD, first) if number == self._plain_rename else (first, second)
        try:
            path = _as_owner_of(thread, lambda: _read_path(thread, ctypes.c_int(directory).value, address))
            if self._may_be_stuck(os.lstat(path)):
                worker = workload.fork(lambda: self._free(path, thread), [self._context.null] * 3, [])
                self._context.children[worker] = lambda status, usage: self._let_go(id)
                return
        except (OSError, OverflowError):
            pass  # the call itself will say what is wrong
        self._let_go(id)

    def _let_go(self, id: int) -> None:
        try:
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(id, 0, 0, _CONTINUE))
        except FileNotFoundError:
            pass  # it has been killed

    def _may_be_stuck(self, status: os.stat_result) -> bool:
        """Whether the image may have a part in it. Two layers give a single link, but so does Btrfs."""
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_dev == self._root
        return is_ours and (status.st_nlink == 1 or status.st_ctime_ns < self._context.began)

    # In the worker.

    def _free(self, path: str, thread: int) -> int:
        directory, name = os.path.split(path)
        parent = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        groups = processes.read(f"/proc/{thread}/status").partition(b"\nGroups:")[2].partition(b"\n")[0]
        os.setgroups([int(group) for group in groups.split()])
        may_rename = _as_owner_of(thread, lambda: os.access(".", os.W_OK, dir_fd=parent, effective_ids=True))
        if may_rename and name not in (".", "..") and _is_stuck(parent, name):
            self._rebuild(parent, name, 0)
        return 0

    def _rebuild(self, parent: int, name: str, depth: int) -> None:
        """Put a new directory with the same files in the place of this one. If that fails, none is lost."""
        old = trees.open_to_list(name, parent)
        before = os.fstat(old)
        if before.st_dev != self._root or depth > trees.MAX_DEPTH:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        # All the copying comes first, while every file is still in its place.
        for child in os.listdir(old):
            status = os.lstat(child, dir_fd=old)
            if self._may_be_stuck(status) and _is_stuck(old, child):
                self._rebuild(old, child, depth + 1)
            else:
                os.utime(child, ns=_times(status), dir_fd=old, follow_symlinks=False)
        draft, new = _make_draft(parent)
        try:
            _move_all(old, new)
            os.fchown(new, before.st_uid, before.st_gid)
            for attribute in os.listxattr(old):
                os.setxattr(new, attribute, os.getxattr(old, attribute))
            os.fchmod(new, stat.S_IMODE(before.st_mode))
            os.utime(new, ns=_times(before))
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            _move_all(new, old)
            os.rmdir(draft, dir_fd=parent)
            raise
        os.close(old)
        os.close(new)


def _make_draft(parent: int) -> tuple[str, int]:
    name = f".isolate-{os.urandom(8).hex()}"
    os.mkdir(name, 0o700, dir_fd=parent)
    draft = trees.open_to_list(name, parent)
    # Whoever may write in the parent could have put a directory of their own in its place.
    if os.fstat(draft).st_uid or os.fstat(draft).st_mode & 0o077:
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))
    return name, draft


def _is_stuck(parent: int, name: str) -> bool:
    """Ask the overlay, by a rename that must fail. It says EXDEV before it finds the target not empty."""
    target, draft = _make_draft(parent)
    try:
        os.mkdir("filler", dir_fd=draft)
        try:
            os.rename(name, target, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError as error:
            return error.errno == errno.EXDEV
        finally:
            os.rmdir("filler", dir_fd=draft)
        return False
    finally:
        os.close(draft)
        os.rmdir(target, dir_fd=parent)


def _times(status: os.stat_result) -> tuple[int, int]:
    return status.st_atime_ns, status.st_mtime_ns


def _move_all(source: int, target: int) -> None:
    for name in os.listdir(source):
        os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)


def _read_path(thread: int, directory: int, address: int) -> str:
    """Only an ancestor of all, as the agent is, may do this under Yama."""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        path = os.fsdecode(os.pread(memory, _PATH_MAX, address).partition(b"\0")[0])
    finally:
        os.close(memory)
    start = "root" if path.startswith("/") else "cwd" if directory == _AT_FDCWD else f"fd/{directory}"
    return f"{os.readlink(f'/proc/{thread}/{start}')}/{path.strip('/') or '.'}"


def _as_owner_of(thread: int, action: Callable[[], T]) -> T:
    """Without CAP_SYS_PTRACE, only a process's own user may look into it."""
    owner = os.stat(f"/proc/{thread}")
    if not (owner.st_uid or owner.st_gid):
        return action()
    # A change of id makes us as dumpable as this setting says, and clears the signal at our parent's death.
    if processes.read("/proc/sys/fs/suid_dumpable").strip() not in (b"0", b"2"):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))
    last_signal = ctypes.c_int()
    libc.prctl(_PR_GET_PDEATHSIG, ctypes.addressof(last_signal))
    try:
        libc.call("setfsgid", owner.st_gid)
        libc.call("setfsuid", owner.st_uid)
        return action()
    finally:
        libc.call("setfsuid", 0)
        libc.call("setfsgid", 0)
        libc.prctl(libc.PR_SET_DUMPABLE, 0)
        libc.prctl(libc.PR_SET_PDEATHSIG, last_signal.value)
