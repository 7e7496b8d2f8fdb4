"""Kernel calls that the standard library lacks, under their kernel names."""

from __future__ import annotations

import ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    # The steps of a start whose failure has a remedy of its own.
    Step = Literal["reach path", "mount overlay", "seccomp listener", "read memory"]

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_GET_SECCOMP = 21
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PR_GET_NO_NEW_PRIVS = 39

CLONE_NEWUSER = 0x10000000

MS_BIND = 0x1000
MNT_DETACH = 2

MFD_CLOEXEC = 1

# The same on every architecture.
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_CLOSE_RANGE = 436

# PyDLL keeps the GIL, as a call that clones the process must.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = _libc.mmap.restype = ctypes.c_long


def call(name: str, *arguments: int | bytes | None, doing: str = "", step: Step | None = None) -> int:
    """Call a C function. A failure is an `OSError` that says what was being done."""
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result: int = getattr(_libc, name)(*words)
    if result == -1:
        code = ctypes.get_errno()
        raise at_step(step, OSError(code, f"{doing or name}: {os.strerror(code)}"))
    return result


def at_step(step: Step | None, error: OSError) -> OSError:
    """Note on `error` what failed. A class for that would displace its own, such as `FileNotFoundError`."""
    vars(error)["step"] = step
    return error


def step_of(error: OSError) -> Step | None:
    return vars(error).get("step")


def prctl(option: int, first: int | bytes = 0, second: int | bytes = 0) -> int:
    return call("prctl", option, first, second, 0, 0, doing=f"prctl({option})")


# The standard library has these three, but not where it was built for an old C library, as conda's is.


def memfd_create(name: str, flags: int = MFD_CLOEXEC) -> int:
    return call("memfd_create", name.encode(), flags)


def pidfd_open(pid: int) -> int:
    return call("syscall", _PIDFD_OPEN, pid, 0, doing="pidfd_open")


def pidfd_send_signal(pidfd: int, number: int) -> None:
    call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, None, 0, doing="pidfd_send_signal")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = (os.fsencode(name) or None for name in (source, target, kind))
    call("mount", *names, flags, options.encode() or None, doing=f"mount {source} on {target}")


def mount_overlay(
    target: str, *, lower: str, upper: str, work: str, flags: int, userxattr: bool, volatile: bool = False
) -> None:
    """Show `upper` over `lower` at `target`. `work` is made here, on the file system of `upper`."""
    os.mkdir(work)
    options, fds = ["userxattr"] * userxattr + ["volatile"] * volatile, []
    try:
        for name, path in ("lowerdir", lower), ("upperdir", upper), ("workdir", work):
            if path.isascii() and not any(mark in path for mark in ",:\\"):
                options.append(f"{name}={path}")
            else:  # it would be read as several options, and gVisor knows no escapes
                fds.append(os.open(path, os.O_PATH))
                options.append(f"{name}=/proc/self/fd/{fds[-1]}/.")
        mount("overlay", target, "overlay", flags, ",".join(options))
    except OSError as error:
        raise at_step("mount overlay", error) from None
    finally:
        for fd in fds:
            os.close(fd)


def detach(target: str) -> None:
    call("umount2", os.fsencode(target), MNT_DETACH, doing=f"unmount {target}")


def write_setting(path: str, text: str) -> None:
    """Write a kernel control file, which has to be done in one call."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def close_all_but(*kept: int) -> None:
    start = 0
    for fd in sorted(kept):
        if start < fd:
            _close_range(start, fd)
        start = fd + 1
    _close_range(start, os.sysconf("SC_OPEN_MAX"))


def _close_range(start: int, end: int) -> None:
    """In conda's Python, `os.closerange` makes a call for each number, which on gVisor takes seconds."""
    try:
        call("syscall", _CLOSE_RANGE, start, end - 1, 0)
    except OSError:  # before Linux 5.9
        os.closerange(start, end)
