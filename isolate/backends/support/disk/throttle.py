"""Holding limits.disk_bandwidth and limits.disk_iops with a cgroup."""

from __future__ import annotations

import contextlib
from contextlib import ExitStack

import attrs

from ....linux.cgroups import Cgroup, io
from ....plan import Plan
from ....plan.storage import io_limits
from ...base import Guest
from .fallback import refuse_io_limits

_REMEDY = (
    "Delegate cgroup v2's `io` and `memory` controllers, and name the group in ISOLATE_CGROUP. Or run "
    "backend='process' as root, or use backend='firecracker'."
)


def needs_synchronous_writes(plan: Plan) -> bool:
    """cgroup v1 sees only the writes that a process waits for, and not those that the kernel makes later."""
    return bool(io_limits(plan.policy.limits)) and io.is_v1()


def hold(
    guest: Guest,
    plan: Plan,
    cgroup: Cgroup | None,
    device: int,
    cleanup: ExitStack,
    *,
    is_synchronous: bool = False,
) -> None:
    """`device` is that of the file system which the sandbox writes to. Call it after the launch."""
    rates = io_limits(plan.policy.limits)
    if not rates:
        return None
    directory = cgroup and cgroup.directory_of(io.V1 if is_synchronous else io.V2)
    disk = io.whole_disk(device)
    if not (cgroup and directory):
        return refuse_io_limits(plan, "no cgroup can hold it here", _REMEDY)
    if not disk:
        cause = "the file system that holds the sandbox's files has no block device of its own"
        return refuse_io_limits(plan, cause, "Keep them on ext4 or XFS.")
    try:
        io.set_rates(directory, disk, rates)
        held = {name: io.write_rate(directory, disk, name) for name in rates}
    except OSError as error:
        return refuse_io_limits(plan, f"the cgroup does not take it ({error})", _REMEDY)
    cleanup.callback(_lift, directory, disk, list(rates))
    guest.mechanisms = {**guest.mechanisms, **{name: cgroup.mechanism for name in held if held[name]}}
    if is_synchronous:
        gap = {"disk_io": "cgroup v1 does not limit what is written through a shared mapping and not synced."}
        guest.wall = attrs.evolve(guest.wall, not_covered={**guest.wall.not_covered, **gap})
    return None


def _lift(directory: str, disk: str, names: list[str]) -> None:
    """A process cannot be killed while it waits for its turn."""
    with contextlib.suppress(OSError):
        io.set_rates(directory, disk, dict.fromkeys(names))
