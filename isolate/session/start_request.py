"""What the guest agent is told to apply to itself, before it runs any code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..plan import Plan
from ..profiles.seccomp import compile_filter


def start_request(plan: Plan, own: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's first request. The backend's `own` settings replace the common ones."""
    policy = plan.policy
    return {
        "op": "start",
        "env": dict(plan.environment),
        "workdir": policy.workdir,
        "packages": plan.package_directory,
        "allow_root": policy.allow_root,
        "label": {"apparmor": policy.apparmor, "selinux": policy.selinux},
        "processes": policy.limits.processes,
        "python": plan.pythons if plan.needs_new_python else None,
        **({} if "seccomp" in own else _filters(plan)),
        **own,
    }


def _filters(plan: Plan) -> dict[str, bytes | None]:
    return {
        # A set-uid file in a host directory would run as the caller for whoever finds it.
        "seccomp": compile_filter("default", forbid_setid=plan.reaches_host),
        "workload_seccomp": compile_filter("strict") if plan.policy.syscalls == "strict" else None,
    }
