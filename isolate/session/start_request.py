"""What the guest agent is told to apply to itself, before it runs any code."""

from __future__ import annotations

import itertools
import os

from ..backends.base import Guest, has_watched_disk
from ..describe import debugging
from ..errors import UnsupportedError
from ..plan import Plan
from ..plan.capabilities import kept_capabilities
from ..plan.sizing import cores
from ..profiles.seccomp import agents_level, compile_filter
from ..shared.messages import BackendSetup, StartRequest

# Sandboxes with a few cores each take turns, so that they spread over the host's.
_turns = itertools.count()


def start_request(plan: Plan, guest: Guest, measured: str | None) -> StartRequest:
    """The agent's first request. The backend's own settings replace the common ones."""
    policy, count = plan.policy, cores(plan.policy.limits)
    if policy.as_built and "as_built" not in guest.setup:
        raise UnsupportedError("as_built: this backend does not keep an image's owners. Choose another.")
    request: StartRequest = {
        "op": "start",
        "env": dict(plan.environment),
        "workdir": str(policy.workdir),
        "packages": plan.package_directory,
        "allow_root": policy.allow_root,
        "capabilities": kept_capabilities(policy),
        "debug": policy.syscalls == "debug",
        "pipes_cores": guest.wall.kernel == "shared" and debugging.core_pattern().startswith(b"|"),
        "label": {"apparmor": policy.apparmor, "selinux": policy.selinux},
        "processes": policy.limits.processes,
        "python": plan.pythons if plan.needs_new_python else None,
        "reply_timeout": guest.reply_timeout,
        "measured": measured,
        "cores": count,
        "first_core": os.getpid() + next(_turns) * count if count else 0,
    }
    if plan.redirect and "netfilter" in guest.setup:
        request["redirect"] = plan.redirect
    setup: BackendSetup = request
    if "seccomp" not in guest.setup:
        setup.update(_filters(plan, guest))
    setup.update(guest.setup)
    return request


def _filters(plan: Plan, guest: Guest) -> BackendSetup:
    return {
        # A set-uid file in a host directory would run as the caller for whoever finds it.
        "seccomp": compile_filter(
            agents_level(plan.policy.syscalls),
            forbid_setid=plan.reaches_host,
            as_built=plan.policy.as_built,
            watched_disk=has_watched_disk(plan, guest),
        ),
        "workload_seccomp": compile_filter("strict") if plan.policy.syscalls == "strict" else None,
    }
