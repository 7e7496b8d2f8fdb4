"""The one line of a result that names the policy setting behind a failure."""

from __future__ import annotations

from ...plan import Plan

_TAIL = 2000
_NO_NETWORK = (
    "The sandbox has no network, only its own loopback. `network=Network(allow=[...])` lets it reach hosts, "
    "and `install()` adds Python packages without one."
)
_ONLY_BY_PROXY = "The sandbox has no DNS or direct route. It reaches hosts only by the proxy in $HTTPS_PROXY."


def _size(count: int | None) -> str:
    return "none" if count is None else f"{count / 2**20:g} MiB"


def hint(plan: Plan, reason: str, complaint: str, timeout: float | None) -> str:
    """`complaint` is what a failed call wrote about its failure."""
    policy, limits = plan.policy, plan.policy.limits
    if reason == "timeout":
        after = f" after {timeout:g} s" if timeout else ""
        return f"Timed out{after}. The `timeout` argument, limits.timeout and limits.lifetime set this."
    if reason == "cpu":
        return "Out of CPU time. The `cpu_time` argument sets this."
    if reason == "memory":
        return f"Out of memory: limits.memory is {_size(limits.memory)}, files held in RAM included."
    strict = policy.syscalls == "strict"
    causes = {
        **{difference.text: difference.signs for difference in plan.differences},
        "syscalls='strict' forbids new processes and network sockets.": (
            ("Operation not permitted", "Address family not supported") if strict else ()
        ),
        f"Files may take {_size(plan.storage_size)}: limits.disk, or 3/4 of limits.memory if that is less.": (
            "No space left on device",
        ),
        "Only the workdir, the home directory, /tmp, and `mounts` in 'rw' or 'copy' mode can be written.": (
            "Read-only file system",
        ),
        f"The sandbox may be at limits.processes, which is {limits.processes}.": (
            "Resource temporarily unavailable",
            "can't start new thread",
            "Cannot fork",
        ),
        _ONLY_BY_PROXY if policy.network.allow else _NO_NETWORK: (
            "Network is unreachable",
            "Temporary failure in name resolution",
            "Name or service not known",
            "Could not resolve host",
        ),
        "The sandbox sees a host's file only if `mounts` grants it.": ("No such file or directory",),
    }
    tail = complaint[-_TAIL:]
    return next((cause for cause, signs in causes.items() if any(sign in tail for sign in signs)), "")
