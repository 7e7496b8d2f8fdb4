"""`syscalls="debug"` under gVisor, which applies a seccomp filter before a tracer can change the call.

Linux does it afterwards. So here the filter inside does not bind a tracer, and what rests on it is refused.
"""

from __future__ import annotations

from ...errors import UnsupportedError
from ...plan import Plan
from ...shared.messages import BackendSetup


def check(plan: Plan) -> None:
    if plan.policy.syscalls == "debug" and plan.reaches_host:
        raise UnsupportedError(
            "syscalls: in gVisor a tracer can get past the seccomp filter, which guards 'rw' mounts, so "
            "'debug' cannot go with one. Use mode='copy' or 'ro', or backend='process'."
        )


def agent_setup(plan: Plan) -> BackendSetup:
    """gVisor's own Yama would keep a debugger from attaching to what another command has forked."""
    if plan.policy.syscalls != "debug":
        return {}
    return {"own_kernel_settings": {"/proc/sys/kernel/yama/ptrace_scope": "0"}}


def not_covered(plan: Plan) -> dict[str, str]:
    if plan.policy.syscalls != "debug":
        return {}
    return {
        "debug": "A tracer can get past the seccomp filter inside gVisor, and reach all of gVisor's system "
        "calls. In namespaces of its own, it may pass limits.disk and limits.processes, not limits.memory."
    }
