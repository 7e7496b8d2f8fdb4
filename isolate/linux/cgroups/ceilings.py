"""The limits that cgroups really put on a process, found from its /proc/PID/cgroup and nobody's word."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from . import files, hierarchies

# For each limit: its controller, and the files that give it in v2 and in v1.
_SOURCES = {
    "memory": ("memory", ["memory.max"], ["memory.limit_in_bytes"]),
    "processes": ("pids", ["pids.max"], ["pids.max"]),
    "cpus": ("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
}


class Ceiling(NamedTuple):
    """`value` is in bytes, tasks or cores."""

    value: float
    file: str


def ceilings(listing: str, limits: Iterable[str], *, inherited: bool) -> dict[str, Ceiling]:
    """Those of `limits` that are set on the process's own groups, or if `inherited`, on any above them."""
    rows = (line.split(":", 2) for line in listing.split("\n") if line)
    groups = {controller: group for _, names, group in rows for controller in names.split(",")}
    found = {}
    for limit in limits:
        controller, in_v2, in_v1 = _SOURCES[limit]
        key, names = (controller, in_v1) if controller in groups else (hierarchies.UNIFIED, in_v2)
        directories = _directories(key, groups[key]) if key in groups else []
        read = (_read(directory, names) for directory in directories[: None if inherited else 1])
        if tightest := min(filter(None, read), key=lambda ceiling: ceiling.value, default=None):
            found[limit] = tightest
    return found


@functools.cache
def _mounts() -> list[tuple[frozenset[str], str, str]]:
    mounts = hierarchies.visible_mounts()
    return [(mount.controllers, str(mount.root).rstrip("/"), str(mount.point)) for mount in mounts]


def _directories(controller: str, group: str) -> list[str]:
    """The group's directory, then those above it. `pathlib` would take most of a start's allowance."""
    for controllers, root, point in _mounts():
        if controller in controllers and f"{group}/".startswith(f"{root}/") and "/.." not in group:
            names = group[len(root) :].rstrip("/").split("/")
            return [point + "/".join(names[:depth]) for depth in range(len(names), 0, -1)]
    return []


def _read(directory: str, names: list[str]) -> Ceiling | None:
    try:
        amount, *period = (word for name in names for word in files.read(directory, name).split())
    except (FileNotFoundError, PermissionError):
        return None
    if not amount.isdigit():  # "max" or -1
        return None
    return Ceiling(int(amount) / int(period[0]) if period else int(amount), f"{directory}/{names[0]}")
