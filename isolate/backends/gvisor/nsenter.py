"""Runs a second `runsc` command beside the first, in its namespaces and root. It is a program of its own."""

from __future__ import annotations

import os
import sys

from ...linux import namespaces
from ...shared import libc


def main() -> int:
    """The arguments, after the loader's own, are a pidfd of the first `runsc`, and the command."""
    pidfd, *argv = sys.argv[3:]
    try:
        if os.geteuid() == 0:
            os.setgroups([])
    except PermissionError:
        pass  # root of a user namespace that may not, and so has no groups of its own to give away
    libc.call("setns", int(pidfd), namespaces.SANDBOX, doing="enter the sandbox's namespaces")
    os.close(int(pidfd))
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    pid = os.fork()  # only a child is in the PID namespace
    if pid == 0:
        libc.prctl(libc.PR_SET_PDEATHSIG, 9)
        os.execve(argv[0], argv, {})
    return 1 if os.waitpid(pid, 0)[1] else 0
