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
# By the arguments that are ids: the calls' numbers on each architecture.
_CALLS: dict[tuple[int, ...], dict[str, tuple[int, ...]]] = {
    (0,): {"x86_64": (105, 106), "aarch64": (146, 144)},  # setuid, setgid
    (0, 1): {"x86_64": (113, 114), "aarch64": (145, 143)},  # setreuid, setregid
    (0, 1, 2): {"x86_64": (117, 119), "aarch64": (147, 149)},  # setresuid, setresgid
    (1, 2): {"x86_64": (92, 93, 94), "aarch64": (55,)},  # chown, fchown, lchown
    (2, 3): {"x86_64": (260,), "aarch64": (54,)},  # fchownat
}
_step = struct.Struct("HBBI").pack


def refusals(machine: str, own: int) -> bytes:
    """Instructions to put ahead of a seccomp filter. They allow nothing: any other call goes on to it.

    `own` is the one user's id, and the one group's. Each instruction shows in the time of a start.
    """
    if machine not in _AUDIT_ARCH:
        return b""
    # It is put together from its end, since a jump counts the instructions that it passes over.
    steps = [_step(_RETURN, 0, 0, _REFUSE)]
    entries = {}
    for arguments, numbers in _CALLS.items():
        passed = len(steps)
        for argument in arguments:
            steps.append(_step(_JUMP_IF_EQUAL, passed, len(steps) - 1, _UNCHANGED))
            steps.append(_step(_JUMP_IF_EQUAL, passed + 1, 0, own))
            steps.append(_step(_LOAD, 0, 0, _ARGUMENTS + 8 * argument))
            passed = 0
        entries.update(dict.fromkeys(numbers[machine], len(steps)))
    otherwise = len(steps)
    for number, entry in entries.items():
        steps.append(_step(_JUMP_IF_EQUAL, len(steps) - entry, otherwise, number))
        otherwise = 0
    steps.append(_step(_LOAD, 0, 0, _NUMBER))
    steps.append(_step(_JUMP_IF_EQUAL, 0, len(steps), _AUDIT_ARCH[machine]))
    steps.append(_step(_LOAD, 0, 0, _ARCHITECTURE))
    return b"".join(reversed(steps))


# Made here, so that the fork server does it once for all of its children.
_USUAL_ID = 1000
_USUAL = refusals(os.uname().machine, _USUAL_ID)


def for_this_process() -> bytes:
    """Nothing where the ids are not the sandbox's own, but the host's, for which the kernel is right."""
    return _USUAL if os.geteuid() == os.getegid() == _USUAL_ID else b""
