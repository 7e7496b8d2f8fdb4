"""What holds `limits.memory` and `limits.cpus`: a cgroup where there is one, and else the watchdog."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...policy import Limits
from ..base import WATCHDOG, Guest, MemoryGauge

if TYPE_CHECKING:
    from ...linux.cgroups import Cgroup
    from ...linux.meter import Meter


def hold_limits(guest: Guest, limits: Limits, cgroups: Mapping[str, Cgroup], meter: Meter | None) -> None:
    """Give `guest` a mechanism for each of the two that it has none for, and the watchdog its means.

    `cgroups` has the group that holds each limit, if one does. With no `meter`, the start check refuses a
    limit that is left to the watchdog.
    """
    chosen = {name: cgroups[name].mechanism if name in cgroups else WATCHDOG for name in ("memory", "cpus")}
    guest.mechanisms = {**chosen, **guest.mechanisms}
    if "memory" in cgroups:
        guest.oom_kills = cgroups["memory"].oom_kills
    if meter is None:
        return
    guest.meter = meter
    # A cgroup around a runtime can only kill all of it, so the watchdog has to act first.
    is_around_runtime = "memory" in cgroups and not meter.sees_workload
    if limits.memory and (guest.mechanisms["memory"] == WATCHDOG or is_around_runtime):
        guest.memory_in_use = MemoryGauge(meter, limits.memory)
    if limits.cpus and guest.mechanisms["cpus"] == WATCHDOG:
        guest.throttle = meter


def left_to_caller(guest: Guest, limits: Limits) -> list[str]:
    """The limits that the watchdog's process has no means of holding. For "timeout", only the last resort."""
    is_in_reach = sys.platform == "linux" and guest.wall.pid is not None
    gauge, throttle = guest.memory_in_use, guest.throttle
    is_metered = isinstance(gauge, MemoryGauge) and gauge.meter is guest.meter
    is_left = {
        "memory": limits.memory and gauge and not (is_in_reach and is_metered),
        "cpus": limits.cpus and throttle and not (is_in_reach and throttle is guest.meter),
        "lifetime": limits.lifetime and not is_in_reach,
        "timeout": not is_in_reach,
    }
    return [name for name in is_left if is_left[name]]
