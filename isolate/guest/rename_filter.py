"""The seccomp filter that has each rename wait for the agent. `renames` says why."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ..shared import libc
from . import bpf

RENAME = {"x86_64": 82}
_RENAME_AT = {"x86_64": (264, 316), "aarch64": (38, 276)}
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 8, 32
_ALLOW, _NOTIFY = (struct.pack("HBBI", 6, 0, 0, action) for action in (0x7FFF0000, 0x7FC00000))

listener: int | None = None


def install() -> None:
    """Put the filter on this process, unless a container around us has the one listener there can be."""
    global listener
    machine = os.uname().machine
    numbers = (*_RENAME_AT[machine], *([RENAME[machine]] if machine in RENAME else []))
    program = bpf.on_machine(machine, b"".join(bpf.only_if(number, _NOTIFY) for number in numbers)) + _ALLOW
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    for flags in _NEW_LISTENER | _WAIT_KILLABLE_RECV, _NEW_LISTENER:  # the first takes Linux 5.19
        try:
            listener = libc.call(
                "syscall", _SECCOMP[machine], _SET_MODE_FILTER, flags, header, doing="seccomp"
            )
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBUSY):
                raise
