"""Turn the rules of `seccomp.toml` into a BPF program or an OCI profile.

In the file, the first matching rule wins. libseccomp, and so every OCI runtime, has no such order: an
unconditional rule swallows the conditional ones for the same call, and its "not equal" compares all 64
bits of an argument of which the kernel reads 32. So the rules are first cut into cases that do not
overlap, and that test only masked equality on the low 32 bits. Those mean the same in any order.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

from ..errors import BackendUnavailableError, PolicyError, suggest

Level = Literal["default", "strict", "debug"]

_LEVELS = ("default", "strict", "debug")
_ARCHITECTURES = ("x86_64", "aarch64")
_ALLOW = "allow"
_ASK = "ask"
_USER_NOTIF = 0x7FC0_0000
_UNLISTED = "ENOSYS"
# Linux's numbers: the `errno` module has the host's, and a profile may be made on another OS.
_ERRNO = {"EPERM": 1, "EACCES": 13, "ENOTTY": 25, "ENOSYS": 38, "EOPNOTSUPP": 95, "EAFNOSUPPORT": 97}
_WORD = 0xFFFF_FFFF
_BINARY_TREE = 2


class _Pattern(NamedTuple):
    """The argument lists whose bits under `mask` equal `value`: six 32-bit words, the first highest."""

    mask: int = 0
    value: int = 0

    @classmethod
    def on_argument(cls, index: int, mask: int, value: int) -> _Pattern:
        return cls(mask << 32 * (5 - index), value << 32 * (5 - index))

    def overlaps(self, other: _Pattern) -> bool:
        return not (self.value ^ other.value) & self.mask & other.mask

    def within(self, other: _Pattern) -> _Pattern:
        """What both of two overlapping patterns match."""
        return _Pattern(self.mask | other.mask, self.value | other.value)

    def without(self, other: _Pattern) -> Iterator[_Pattern]:
        """What only this one matches, split by the first bit that differs from `other`."""
        if not self.overlaps(other):
            yield self
            return
        mask, value = self
        while undecided := other.mask & ~mask:
            bit = 1 << undecided.bit_length() - 1
            mask |= bit
            yield _Pattern(mask, value | bit & ~other.value)
            value |= bit & other.value

    def comparisons(self) -> Iterator[tuple[int, int, int]]:
        """Index, mask and value: one per argument, since runc reads two as alternatives."""
        for index in range(6):
            shift = 32 * (5 - index)
            if mask := self.mask >> shift & _WORD:
                yield index, mask, self.value >> shift & _WORD


@functools.cache
def _load(name: str = "seccomp") -> dict[str, Any]:
    with open(os.path.join(os.path.dirname(__file__), f"{name}.toml"), "rb") as file:
        return tomllib.load(file)


def _patterns(conditions: list[dict[str, Any]], constants: dict[str, int]) -> list[_Pattern]:
    """The alternative ways of meeting all of a rule's conditions."""
    patterns = [_Pattern()]
    for condition in conditions:
        if "one_of" in condition:
            compared = constants[condition["under"]] if "under" in condition else _WORD
            tests = [(compared, constants[name]) for name in condition["one_of"]]
        else:
            tests = [(constants[name], constants[name]) for name in condition["any_bit"]]
        choices = [_Pattern.on_argument(condition["index"], mask, value) for mask, value in tests]
        patterns = [old.within(new) for old in patterns for new in choices if old.overlaps(new)]
    return patterns


def _cases(
    level: Level, forbid_setid: bool, as_built: bool, watched_disk: bool, netfilter: bool = False
) -> Iterator[tuple[str, str, _Pattern]]:
    """Call, action and arguments, for all that is not left to the default action."""
    if level not in _LEVELS:
        raise PolicyError(f"syscalls: unknown level {level!r}. {suggest(level, _LEVELS)}")
    applies = {
        None: True,
        "strict": level == "strict",
        "debug": level == "debug",
        "as_built": as_built,
        "forbid_setid": forbid_setid,
        "netfilter": netfilter,
        "watched_disk": watched_disk,
    }
    return _cut(_load(), applies, _UNLISTED)


def _cut(
    profile: dict[str, Any], applies: dict[str | None, bool], unlisted: str
) -> Iterator[tuple[str, str, _Pattern]]:
    undecided: dict[str, list[_Pattern]] = {}
    for rule in profile["rule"]:
        if not applies[rule.get("only")]:
            continue
        for pattern in _patterns(rule.get("args", []), profile["constants"]):
            for call in rule["calls"]:
                parts = undecided.get(call, [_Pattern()])
                undecided[call] = [rest for part in parts for rest in part.without(pattern)]
                # libseccomp rejects a rule that repeats the default action.
                if rule["action"] != unlisted:
                    yield from (
                        (call, rule["action"], p.within(pattern)) for p in parts if p.overlaps(pattern)
                    )


def agents_level(level: Level) -> Level:
    """The filter that all inherit. "strict" goes on top, in the workload alone, as the agent has to fork."""
    return "default" if level == "strict" else level


def oci_profile(
    level: Level,
    *,
    forbid_setid: bool = False,
    as_built: bool = False,
    netfilter: bool = False,
    watched_disk: bool = False,
) -> dict[str, Any]:
    """The rules as Docker, Podman and the OCI runtime specification take them.

    It names no architecture, so a runtime admits its native ABI alone.
    """
    groups: dict[tuple[str, _Pattern], list[str]] = {}
    for call, action, pattern in _cases(level, forbid_setid, as_built, watched_disk, netfilter):
        groups.setdefault((action, pattern), []).append(call)
    entries = []
    for (action, pattern), calls in groups.items():
        entry: dict[str, Any] = {"names": calls, "action": "SCMP_ACT_ALLOW"}
        if action != _ALLOW:
            entry.update(action="SCMP_ACT_ERRNO", errnoRet=_ERRNO[action])
        if pattern.mask:
            entry["args"] = [
                {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
                for index, mask, value in pattern.comparisons()
            ]
        entries.append(entry)
    return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": _ERRNO[_UNLISTED], "syscalls": entries}


@functools.cache
def compile_filter(
    level: Level,
    *,
    forbid_setid: bool = False,
    as_built: bool = False,
    watched_disk: bool = False,
    arch: str | None = None,
) -> bytes:
    """The rules as an array of `struct sock_filter`, for `arch` or else for the host."""
    return _program(list(_cases(level, forbid_setid, as_built, watched_disk)), _UNLISTED, arch)


@functools.cache
def compile_landlock_filter(
    *, open_signals: bool, open_sockets: bool, gpus: bool = False
) -> tuple[bytes, dict[str, int]]:
    """The rules of `landlock.toml` for the host, and the numbers of the calls that go to the supervisor."""
    applies = {None: True, "open_signals": open_signals, "open_sockets": open_sockets, "gpus": gpus}
    cases = list(_cut(_load("landlock"), applies, _ALLOW))
    program = _program(cases, _ALLOW, None)
    import pyseccomp

    asked = (call for call, action, _ in cases if action == _ASK)
    numbers = {call: pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call) for call in asked}
    return program, {call: number for call, number in numbers.items() if number >= 0}


def _program(cases: list[tuple[str, str, _Pattern]], unlisted: str, arch: str | None) -> bytes:
    arch = arch or platform.machine()
    if arch not in _ARCHITECTURES:
        raise BackendUnavailableError(
            f"There is no seccomp profile for the architecture {arch!r}.",
            f"Use a Linux host with one of: {', '.join(_ARCHITECTURES)}.",
        )
    try:
        import pyseccomp  # Late: importing it runs ldconfig, and fails without the library.
    except ImportError as error:
        raise BackendUnavailableError(
            f"The seccomp filter cannot be compiled: {error}.", "On Linux, run `pip install pyseccomp`."
        ) from error
    except (RuntimeError, OSError) as error:
        _raise_if_short_of_descriptors()
        raise BackendUnavailableError(
            f"The seccomp filter cannot be compiled: {error}.",
            "Install the package libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch, Alpine).",
        ) from error
    try:
        return _compile(pyseccomp, cases, unlisted, arch)
    except OSError as error:
        raise BackendUnavailableError(
            f"libseccomp could not compile the seccomp filter: {error}.",
            "Use libseccomp 2.4 or later (2.5 for landlock), on Linux 4.14 or later with seccomp enabled.",
        ) from error


def _compile(lib: Any, cases: list[tuple[str, str, _Pattern]], unlisted: str, arch: str) -> bytes:
    actions = {_ALLOW: lib.ALLOW, _ASK: _USER_NOTIF} | {
        name: lib.ERRNO(code) for name, code in _ERRNO.items()
    }
    target = getattr(lib.Arch, arch.upper())
    program = lib.SyscallFilter(actions[unlisted])
    program.set_attr(lib.Attr.ACT_BADARCH, lib.KILL_PROCESS)
    # Before 2.5 the library has only a linear search, which is slower but decides the same.
    with contextlib.suppress(OSError):
        program.set_attr(lib.Attr.CTL_OPTIMIZE, _BINARY_TREE)
    if target != lib.system_arch():
        program.add_arch(target)
        program.remove_arch(lib.Arch.NATIVE)
    for call, action, pattern in cases:
        # Unknown to this library or absent from this architecture. With no rule, it gets ENOSYS.
        if lib.resolve_syscall(target, call) < 0:
            continue
        program.add_rule(
            actions[action],
            call,
            *(lib.Arg(index, lib.MASKED_EQ, mask, value) for index, mask, value in pattern.comparisons()),
        )
    from ..shared import libc  # Late: this module also serves systems that are not Linux.

    with open(libc.memfd_create("seccomp"), "rb") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()


def _raise_if_short_of_descriptors() -> None:
    """The search for libseccomp starts ldconfig, and takes a failure of that for a missing library."""
    with ExitStack() as opened:
        for _ in range(8):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
