"""Sparing `runsc` the kernel's RCU grace periods, of about 10 ms each, which a start would sleep through."""

from __future__ import annotations

import fcntl
import os
import resource

from ....guest import bpf, confine

_MEMBARRIER = {"x86_64": 324, "aarch64": 283}
_REGISTER_PRIVATE_EXPEDITED = 16
# These run the guest in processes of their own, so they use only the global barrier.
_WITHOUT_PRIVATE_BARRIER = ("--platform=systrap", "--platform=ptrace")
# Well above 256, from where gVisor takes numbers for the guest's stdio, and insists that they be free.
_HIGH_FD = 1023


def avoid(argv: list[str]) -> list[int]:
    """Call it in the process that becomes `runsc`. Returns the descriptors that it has to inherit."""
    if all(word in _WITHOUT_PRIVATE_BARRIER for word in argv if word.startswith("--platform=")):
        _skip_barrier_registration()
    return _widen_descriptor_table()


def _skip_barrier_registration() -> None:
    """A start executes runsc three times in a row, and each registers for a barrier that only KVM uses."""
    machine = os.uname().machine
    skipped = bpf.load_argument(0) + bpf.only_if(_REGISTER_PRIVATE_EXPEDITED, bpf.answer(0))
    confine.install_filter(bpf.on_machine(machine, bpf.only_if(_MEMBARRIER[machine], skipped)) + bpf.ALLOW)


def _widen_descriptor_table() -> list[int]:
    """Only a process with threads waits for its table to grow. A child's reaches its highest descriptor.

    That one is an empty pipe that nobody can write to.
    """
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= _HIGH_FD:
        return []
    empty, writer = os.pipe()
    high = fcntl.fcntl(empty, fcntl.F_DUPFD, _HIGH_FD)
    os.close(empty)
    os.close(writer)
    return [high]
