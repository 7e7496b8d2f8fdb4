"""EPERM for a call that names another user or group, in a sandbox that has only one of each.

The kernel says EINVAL for an id that the user namespace lacks. Archivers and installers forgive only EPERM,
which is what an ordinary user gets outside. This refuses nothing that the kernel would allow.
"""

from __future__ import annotations

import errno
import os
import struct

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`
_REFUSE = 0x50000 | errno.EPERM
_UNCHANGED = 0xFFFFFFFF

_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Which arguments are a user or a group, and the call's number on each architecture that has it.
_CALLS = {
    "chown": ("-ug", {"x86_64": 92}),
    "lchown": ("-ug", {"x86_64": 94}),
    "fchown": ("-ug", {"x86_64": 93, "aarch64": 55}),
    "fchownat": ("--ug", {"x86_64": 260, "aarch64": 54}),
    "setuid": ("u", {"x86_64": 105, "aarch64": 146}),
    "setgid": ("g", {"x86_64": 106, "aarch64": 144}),
    "setreuid": ("uu", {"x86_64": 113, "aarch64": 145}),
    "setregid": ("gg", {"x86_64": 114, "aarch64": 143}),
    "setresuid": ("uuu", {"x86_64": 117, "aarch64": 147}),
    "setresgid": ("ggg", {"x86_64": 119, "aarch64": 149}),
}
_step = struct.Struct("HBBI").pack
_STEP_SIZE = 8


def refusals(machine: str, uid: int, gid: int) -> bytes:
    """Instructions to put ahead of a seccomp filter. They allow nothing: any other call goes on to it."""
    own = {"u": uid, "g": gid}
    load_number = _step(_LOAD, 0, 0, _NUMBER)
    body = load_number
    for kinds, numbers in _CALLS.values():
        if machine in numbers:
            checks = b"".join(_check(index, own[kind]) for index, kind in enumerate(kinds) if kind in own)
            body += _only_if(numbers[machine], checks + load_number)
    return _step(_LOAD, 0, 0, _ARCHITECTURE) + _only_if(_AUDIT_ARCH[machine], body)


def for_this_process() -> bytes:
    return refusals(os.uname().machine, os.geteuid(), os.getegid())


def _only_if(value: int, steps: bytes) -> bytes:
    return _step(_JUMP_IF_EQUAL, 0, len(steps) // _STEP_SIZE, value) + steps


def _check(argument: int, own: int) -> bytes:
    return (
        _step(_LOAD, 0, 0, _ARGUMENTS + 8 * argument)
        + _step(_JUMP_IF_EQUAL, 2, 0, own)
        + _step(_JUMP_IF_EQUAL, 1, 0, _UNCHANGED)
        + _step(_RETURN, 0, 0, _REFUSE)
    )
