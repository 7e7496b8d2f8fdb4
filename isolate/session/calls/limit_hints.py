"""The hint for a call that a limit ended. Other failures are explained in `session.hints`."""

from __future__ import annotations

from ...policy import Limits


def size(count: int | None) -> str:
    return "none" if count is None else f"{count / 2**20:g} MiB"


def limit_hint(limits: Limits, reason: str, timeout: float | None) -> str:
    if reason == "timeout":
        after = f" after {timeout:g} s" if timeout else ""
        return f"Timed out{after}. The `timeout` argument, limits.timeout and limits.lifetime set this."
    if reason == "cpu":
        return "Out of CPU time. The `cpu_time` argument sets this."
    if reason == "memory":
        return f"Out of memory: limits.memory is {size(limits.memory)}, files held in RAM included."
    return ""
