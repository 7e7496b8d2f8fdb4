"""Pieces of seccomp programs, for a rule that has to see all 64 bits of an argument."""

from __future__ import annotations

import struct

_LOAD, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x05, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`
_ERRNO, _ALLOW = 0x50000, 0x7FFF0000
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_step = struct.Struct("HBBI").pack
_STEP_SIZE = 8

LOAD_NUMBER = _step(_LOAD, 0, 0, _NUMBER)
ALLOW = _step(_RETURN, 0, 0, _ALLOW)


def load_argument(index: int, *, high: bool = False) -> bytes:
    """Its low 32 bits, or else its high ones."""
    return _step(_LOAD, 0, 0, _ARGUMENTS + 8 * index + 4 * high)


def only_if(value: int, steps: bytes) -> bytes:
    return _step(_JUMP_IF_EQUAL, 0, len(steps) // _STEP_SIZE, value) + steps


def skip(steps: bytes) -> bytes:
    """A jump over `steps`, which are to follow it."""
    return _step(_JUMP, 0, 0, len(steps) // _STEP_SIZE)


def answer(code: int) -> bytes:
    """The call is not made, and returns this errno. Zero is success."""
    return _step(_RETURN, 0, 0, _ERRNO | code)


def on_machine(machine: str, steps: bytes) -> bytes:
    """`steps` begin with the call's number loaded."""
    return _step(_LOAD, 0, 0, _ARCHITECTURE) + only_if(_AUDIT_ARCH[machine], LOAD_NUMBER + steps)
