"""Landlock, with every file right and scope that the running kernel's ABI knows."""

from __future__ import annotations

import errno
import os
import stat
import struct

from . import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK = 1 << 6, 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_RIGHTS_SINCE_ABI = {1: _REFER - 1, 2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEV, 9: _RESOLVE_UNIX}
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3

# No grant includes _RESOLVE_UNIX: sockets made inside stay reachable, and a host's socket in a mount is not.
_GRANTS = {
    "read": _EXECUTE | _READ_FILE | _READ_DIR,
    "use": _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV,
    "write": ~(_MAKE_CHAR | _MAKE_BLOCK | _IOCTL_DEV | _RESOLVE_UNIX),
}

# The ABI under which this process has restricted itself. No kernel interface tells.
applied = 0


def abi() -> int:
    """The kernel's Landlock ABI, or 0 if it has none."""
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, _VERSION)
    except OSError as error:
        # EPERM is what an older container profile answers to a call that it does not know.
        if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM):
            return 0
        raise


def _reach(path: str) -> int:
    return os.open(path, os.O_PATH)


def restrict(grants: dict[str, str], version: int, reach: Callable[[str], int] = _reach) -> None:
    """Allow only `grants`: a path, and "read", "use" (write to existing files) or "write"."""
    global applied
    handled = sum(rights for since, rights in _RIGHTS_SINCE_ABI.items() if since <= version)
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if version >= 6 else 0)
    ruleset = libc.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0, doing="start Landlock")
    try:
        for path, grant in grants.items():
            _allow(ruleset, reach(path), path, _GRANTS[grant] & handled)
        libc.call("syscall", _RESTRICT_SELF, ruleset, 0, doing="apply Landlock")
        applied = version
    finally:
        os.close(ruleset)


def _allow(ruleset: int, fd: int, path: str, rights: int) -> None:
    try:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _FILE_RIGHTS
        rule = struct.pack("=Qi", rights, fd)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, doing=f"Landlock rule for {path}")
    finally:
        os.close(fd)
