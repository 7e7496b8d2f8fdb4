"""`syscalls="debug"` is refused unless tracing works and stops at the agent. And where core dumps go."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..backends.base import WATCHDOG
from ..errors import ProtocolError, UnsupportedError
from ..shared.messages import DebuggingReport

if TYPE_CHECKING:
    from ..backends.base import Guest
    from ..plan import Plan
    from ..policy import Policy

# The one limit under which the kernel pipes no dump.
_NO_DUMP = 1


def check_trial(policy: Policy, trial: DebuggingReport | None) -> None:
    if trial is None:
        raise ProtocolError("The agent's report of its confinement lacks the trial of ptrace.")
    if trial["agent_is_open"]:
        raise UnsupportedError(
            "syscalls: under 'debug', this runtime would let the code read the guest agent's memory. "
            "Upgrade it, or use another backend."
        )
    if refusal := trial["refusal"]:
        answer = f" ({os.strerror(refusal)})" if refusal in errno.errorcode else ""
        if policy.apparmor or policy.selinux:
            remedy = "Use a label that may trace its own processes, which isolate's own may not."
        else:
            remedy = (
                "The host forbids it: kernel.yama.ptrace_scope is above 1, or a seccomp or AppArmor profile, "
                "such as that of `isolate mac install launcher`, confines the sandbox. Lift that, or use "
                "backend='firecracker'."
            )
        raise UnsupportedError(
            f"syscalls: 'debug' needs ptrace, which fails in the sandbox{answer}. {remedy}"
        )


def core_pattern() -> bytes:
    try:
        with open("/proc/sys/kernel/core_pattern", "rb", buffering=0) as file:
            return file.read(256)
    except (FileNotFoundError, PermissionError):  # a kernel without core dumps, or a confined caller
        return b""


def gaps(plan: Plan, guest: Guest, core_limit: int) -> Iterator[tuple[str, str]]:
    if guest.wall.kernel == "shared" and guest.wall.pid is not None:
        handler = core_pattern()[:1]
        if handler == b"@" or (handler == b"|" and core_limit != _NO_DUMP):
            yield (
                "core_handler",
                "kernel.core_pattern names a host program, which gets the memory of a crashed process.",
            )
    if plan.policy.syscalls != "debug":
        return
    yield "debug", "The code can trace its user's other processes, and reaches the kernel's code for ptrace."
    if 0 <= core_limit <= _NO_DUMP:
        yield (
            "core_files",
            "A crash leaves no core file, and `ulimit -c` changes nothing. That takes a Linux kernel whose "
            "core_pattern is a relative path, and a hard limit above 0. Run the program under gdb instead.",
        )
    if plan.policy.limits.cpus and guest.mechanisms["cpus"] == WATCHDOG and guest.wall.kernel == "shared":
        yield "debug_cpus", "The watchdog holds limits.cpus with SIGSTOP and SIGCONT, which a debugger sees."
