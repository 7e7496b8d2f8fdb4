"""EPERM for a call that names another user or group, in a sandbox that has only one of each.

The kernel says EINVAL for an id that the user namespace lacks. Archivers and installers forgive only EPERM,
which is what an ordinary user gets outside. This refuses nothing that the kernel would allow.
"""

from __future__ import annotations

import errno
import os

from . import bpf

_UNCHANGED = 0xFFFFFFFF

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


def refusals(machine: str, uid: int, gid: int) -> bytes:
    """Instructions to put ahead of a seccomp filter. They allow nothing: any other call goes on to it."""
    own = {"u": uid, "g": gid}
    body = b""
    for kinds, numbers in _CALLS.values():
        if machine in numbers:
            checks = b"".join(_check(index, own[kind]) for index, kind in enumerate(kinds) if kind in own)
            body += bpf.only_if(numbers[machine], checks + bpf.LOAD_NUMBER)
    return bpf.on_machine(machine, body)


def for_this_process() -> bytes:
    return refusals(os.uname().machine, os.geteuid(), os.getegid())


def _check(argument: int, own: int) -> bytes:
    return bpf.load_argument(argument) + bpf.unless(own, bpf.unless(_UNCHANGED, bpf.answer(errno.EPERM)))
