"""Changing a file's mode, owner, times and size, none of which every Landlock can judge.

The supervisor finds the file, sees where it really lies, and makes the change through that descriptor.
"""

from __future__ import annotations

import errno
import os

from ....shared import libc
from .notify import AT_FDCWD, Call, lies_in, refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
# Two times, each as seconds and a fraction.
_TIMES_SIZE = 32


class Attributes:
    def __init__(self, writable: list[str]) -> None:
        self._writable = writable

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        return {
            "chmod": lambda call: self._change(call, _by_path(call), _mode, 1),
            "fchmod": lambda call: self._change(call, _by_descriptor(call), _mode, 1),
            "fchmodat": lambda call: self._change(call, _at(call), _mode, 2),
            "fchmodat2": lambda call: self._change(call, _at(call, call.integer(3)), _mode, 2),
            "chown": lambda call: self._change(call, _by_path(call), _owner, 1),
            "lchown": lambda call: self._change(call, _by_path(call, follow=False), _owner, 1),
            "fchown": lambda call: self._change(call, _by_descriptor(call), _owner, 1),
            "fchownat": lambda call: self._change(call, _at(call, call.integer(4)), _owner, 2),
            "utime": lambda call: self._change(call, _by_path(call), _seconds, 1),
            "utimes": lambda call: self._change(call, _by_path(call), _microseconds, 1),
            "futimesat": lambda call: self._change(call, _at_or_descriptor(call), _microseconds, 2),
            "utimensat": lambda call: self._change(
                call, _at_or_descriptor(call, call.integer(3)), _nanoseconds, 2
            ),
            "truncate": lambda call: self._change(call, _by_path(call), _size, 1),
        }

    def _change(self, call: Call, name: str, apply: Callable[[Call, bytes, int], object], index: int) -> None:
        """`index` is that of the argument with the new value."""
        if not lies_in(name, self._writable):
            raise refusal(errno.EACCES)
        apply(call, name.encode(), index)
        call.finish()


def _by_path(call: Call, *, follow: bool = True) -> str:
    return call.find(AT_FDCWD, call.path(0), follow=follow)


def _by_descriptor(call: Call) -> str:
    if call.integer(0) < 0:
        raise refusal(errno.EBADF)
    return call.find(call.integer(0), None)


def _at(call: Call, flags: int = 0) -> str:
    if flags & ~(_AT_SYMLINK_NOFOLLOW | _AT_EMPTY_PATH):
        raise refusal(errno.EINVAL)
    path = call.path(1) or (None if flags & _AT_EMPTY_PATH else "")
    return call.find(call.integer(0), path, follow=not flags & _AT_SYMLINK_NOFOLLOW)


def _at_or_descriptor(call: Call, flags: int = 0) -> str:
    return _at(call, flags) if call.arguments[1] else _by_descriptor(call)


def _mode(call: Call, name: bytes, index: int) -> None:
    os.chmod(name, call.arguments[index] & 0o7777)


def _owner(call: Call, name: bytes, index: int) -> None:
    libc.call("chown", name, call.integer(index), call.integer(index + 1))


def _size(call: Call, name: bytes, index: int) -> None:
    libc.call("truncate", name, call.arguments[index])


def _seconds(call: Call, name: bytes, index: int) -> None:
    libc.call("utime", name, call.data(index, _TIMES_SIZE // 2) if call.arguments[index] else None)


def _microseconds(call: Call, name: bytes, index: int) -> None:
    libc.call("utimes", name, call.data(index, _TIMES_SIZE) if call.arguments[index] else None)


def _nanoseconds(call: Call, name: bytes, index: int) -> None:
    libc.call(
        "utimensat", AT_FDCWD, name, call.data(index, _TIMES_SIZE) if call.arguments[index] else None, 0
    )
