"""Where a sandbox's own files are kept, and how much room they get there."""

from __future__ import annotations

import os

from ..policy import Limits, Policy
from ..policy.limits import is_default


def room_in_memory(limits: Limits) -> int:
    """Files held in RAM cannot be killed, so a quarter of the memory is kept for processes."""
    return limits.disk if limits.memory is None else min(limits.disk, limits.memory * 3 // 4)


def is_on_disk(policy: Policy) -> bool:
    if policy.storage or is_default(policy.limits.disk):
        return policy.storage == "disk"
    if room_in_memory(policy.limits) < policy.limits.disk:
        return True
    if not hasattr(os, "sysconf"):  # on Windows, the engine is elsewhere
        return False
    return policy.limits.disk > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4


def io_limits(limits: Limits) -> dict[str, int]:
    """Those that are set, by name."""
    return {name: rate for name in ("disk_bandwidth", "disk_iops") if (rate := getattr(limits, name))}
