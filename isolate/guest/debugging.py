"""The agent's part in `syscalls="debug"`: core files, a trial of ptrace, and waiting for traced children.

What keeps a tracer out of the agent and its forks is that they are not dumpable, and that no process in the
sandbox has CAP_SYS_PTRACE, not even its root.
"""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import struct

from ..shared import libc, processes
from ..shared.c_modules import signal
from . import bpf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from ..shared.messages import DebuggingReport

_PTRACE_DETACH, _PTRACE_SEIZE = 17, 0x4206
_PR_SET_PTRACER = 0x59616D61
_SETRLIMIT = {"x86_64": 160, "aarch64": 164}
_PRLIMIT = {"x86_64": 302, "aarch64": 261}
# The kernel pipes a dump to core_pattern's program under every limit but this, and writes no file so small.
_NO_DUMP = 1
_AGENT_IS_OPEN = 255

_agent = 0
trial: DebuggingReport | None = None


def set_core_limit(*, debug: bool, is_piped: bool) -> bytes:
    """With `debug`, allow core files that stay inside. Returns instructions to precede the filter."""
    ceiling = resource.getrlimit(resource.RLIMIT_CORE)[1] if debug or is_piped else 0
    if not ceiling or (not is_piped and _is_relative(_core_pattern())):
        resource.setrlimit(resource.RLIMIT_CORE, (ceiling, ceiling))
        return b""
    resource.setrlimit(resource.RLIMIT_CORE, (_NO_DUMP, _NO_DUMP))
    return keeping_core_limit(os.uname().machine)


def _core_pattern() -> bytes:
    return processes.read("/proc/sys/kernel/core_pattern").strip()


def _is_relative(pattern: bytes) -> bool:
    """Under fs.suid_dumpable=2, even an absolute path can be taken from the host's root."""
    return pattern[:1] not in (b"", b"|", b"@", b"/")


def keeping_core_limit(machine: str) -> bytes:
    """Setting the limit succeeds and does nothing, since a sanitizer aborts if it may not lower it."""

    def if_null(argument: int, steps: bytes) -> bytes:
        return bpf.load_argument(argument) + bpf.only_if(
            0, bpf.load_argument(argument, high=True) + bpf.only_if(0, steps)
        )

    def if_core(argument: int, steps: bytes) -> bytes:
        return bpf.load_argument(argument) + bpf.only_if(resource.RLIMIT_CORE, steps) + bpf.LOAD_NUMBER

    # A call that only reads goes on. One that does both is refused, or it would be left with no old value.
    changes = if_null(3, bpf.answer(0)) + bpf.answer(errno.EPERM)
    prlimit = if_core(1, if_null(2, bpf.skip(changes)) + changes)
    setrlimit = if_core(0, bpf.answer(0))
    return bpf.on_machine(
        machine, bpf.only_if(_SETRLIMIT[machine], setrlimit) + bpf.only_if(_PRLIMIT[machine], prlimit)
    )


def try_tracing() -> None:
    """Note whether a process like the workload's can trace another, and can reach the agent too."""
    global _agent, trial
    _agent = os.getpid()
    pid = os.fork()
    if pid == 0:
        code = errno.EIO
        try:
            code = _AGENT_IS_OPEN if _reaches(_agent) else _trace_a_child()
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    status = os.waitpid(pid, 0)[1]
    code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else errno.EINTR
    trial = {"agent_is_open": code == _AGENT_IS_OPEN, "refusal": code}


def _reaches(pid: int) -> bool:
    """Neither call disturbs `pid`, which we are a fork of, so it has memory where we have."""
    byte = ctypes.create_string_buffer(1)
    vector = struct.pack("PN", ctypes.addressof(byte), 1)
    calls: dict[str, list[int | bytes]] = {
        "process_vm_readv": [pid, vector, 1, vector, 1, 0],
        "ptrace": [_PTRACE_SEIZE, pid, 0, 0],
    }
    for name, arguments in calls.items():
        try:
            libc.call(name, *arguments)
        except OSError:
            continue
        return True
    return False


def _trace_a_child() -> int:
    libc.prctl(libc.PR_SET_DUMPABLE, 1)
    child = os.fork()
    while child == 0:
        signal.pause()
    try:
        libc.call("ptrace", _PTRACE_SEIZE, child, 0, 0)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return 0


def admit_tracers() -> None:
    """Under Yama only an ancestor may attach. This adds the agent's descendants, and lasts through exec."""
    try:
        libc.prctl(_PR_SET_PTRACER, _agent)
    except OSError as error:
        if error.errno != errno.EINVAL:  # no Yama
            raise


def kill_tracers(pids: Iterable[int]) -> None:
    """A killed process stays until its tracer takes note, and a debugger at its prompt never does."""
    for pid in pids:
        try:
            threads = [f"{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
        except (FileNotFoundError, ProcessLookupError):  # gVisor lists none for a zombie
            threads = [str(pid)]
        for thread in threads:
            words = processes.read(f"/proc/{thread}/status").partition(b"\nTracerPid:")[2].split()
            if words and int(words[0]) not in (0, _agent):
                processes.send(int(words[0]), signal.SIGKILL)


def wait_for_exit(options: int) -> tuple[int, int, Any]:
    """`wait4` for any child. One that has made us its tracer, with PTRACE_TRACEME, is let go at its stop."""
    while True:
        pid, status, usage = os.wait4(-1, options)
        if not pid or not os.WIFSTOPPED(status):
            return pid, status, usage
        number = os.WSTOPSIG(status)
        try:
            # Each exec gives a tracee a SIGTRAP, which is meant for the tracer.
            libc.call("ptrace", _PTRACE_DETACH, pid, 0, 0 if number == signal.SIGTRAP else number)
        except ProcessLookupError:  # it has been killed meanwhile
            continue
