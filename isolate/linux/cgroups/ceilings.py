"""The limits that cgroups really put on a process, found from its /proc/PID/cgroup and nobody's word."""

from __future__ import annotations

import functools
import posixpath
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
    found: dict[str, Ceiling] = {}
    for limit in limits:
        controller, in_v2, in_v1 = _SOURCES[limit]
        key, names = (controller, in_v1) if controller in groups else (hierarchies.UNIFIED, in_v2)
        point, directory = _locate(key, groups[key]) if key in groups else ("", "")
        while directory:
            ceiling = _read(point + directory.rstrip("/"), names)
            if ceiling and (limit not in found or ceiling.value < found[limit].value):
                found[limit] = ceiling
            directory = posixpath.dirname(directory) if inherited and directory != "/" else ""
    return found


@functools.cache
def _mounts() -> list[tuple[frozenset[str], str, str]]:
    mounts = hierarchies.visible_mounts()
    return [(mount.controllers, str(mount.root).rstrip("/"), str(mount.point)) for mount in mounts]


def _locate(controller: str, group: str) -> tuple[str, str]:
    """A mount point, and the group's path beneath it. `pathlib` would take most of a start's allowance."""
    for controllers, root, point in _mounts():
        if controller in controllers and f"{group}/".startswith(f"{root}/") and "/.." not in group:
            return point, group[len(root) :] or "/"
    return "", ""


def _read(directory: str, names: list[str]) -> Ceiling | None:
    try:
        amount, *period = " ".join([files.read(directory, name) for name in names]).split()
    except (FileNotFoundError, PermissionError):
        return None
    if not amount.isdigit():  # "max" or -1
        return None
    return Ceiling(int(amount) / int(period[0]) if period else int(amount), f"{directory}/{names[0]}")
