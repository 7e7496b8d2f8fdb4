"""The C library's `posix_spawn`, which copies no memory.

`os.posix_spawn` has no `setsid` where Python was built for an old C library, as conda's is. It would also
leave the program with two signals ignored, which glibc keeps for itself.
"""

from __future__ import annotations

import ctypes
import os

from ..shared import libc

# The same in glibc and musl.
_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_SIGSET_SIZE = 128
_ROOM_FOR_ATTRIBUTES = 1024


class Spawner:
    """Starts programs in sessions of their own, with no signal blocked or ignored."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_ROOM_FOR_ATTRIBUTES)
        self._attributes = ctypes.addressof(self._buffer)
        self._pid = ctypes.c_int()
        _call("posix_spawnattr_init", self._attributes)
        _call("posix_spawnattr_setsigdefault", self._attributes, b"\xff" * _SIGSET_SIZE)
        _call("posix_spawnattr_setsigmask", self._attributes, bytes(_SIGSET_SIZE))
        _call("posix_spawnattr_setflags", self._attributes, _SETSIGDEF | _SETSIGMASK | _SETSID)

    def spawn(self, path: str, arguments: list[str], environment: dict[str, str]) -> int:
        """It returns after the exec. The host has checked that no text holds a NUL."""
        argv, envp = _strings(arguments), _strings(list(map("=".join, environment.items())))
        pid, *lists = map(ctypes.addressof, (self._pid, argv, envp))
        _call("posix_spawn", pid, os.fsencode(path), None, self._attributes, *lists)
        return self._pid.value


def _strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    """It ends in NULL."""
    encoded = os.fsencode("\0".join(texts)).split(b"\0") if texts else []  # one call encodes all
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _call(name: str, *arguments: int | bytes | None) -> None:
    """These return an error's number."""
    if code := libc.call(name, *arguments):
        raise OSError(code, os.strerror(code))
