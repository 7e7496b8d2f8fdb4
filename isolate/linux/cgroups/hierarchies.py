"""Where the cgroup hierarchies are mounted, and where a process sits in them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# A v1 hierarchy goes by its controllers' names. The kernel lists v2 with none.
UNIFIED = ""


class CgroupMount(NamedTuple):
    controllers: frozenset[str]
    root: PurePosixPath  # The group that shows at `point`. In a container it is often not "/".
    point: PurePosixPath
    device: int


def parse_mounts(mountinfo: str) -> list[CgroupMount]:
    """Pick out the cgroup mounts. Of several on one point, only the last can be seen."""
    mounts = {}
    for line in mountinfo.split("\n"):
        head, _, tail = line.partition(" - ")
        kind = tail.partition(" ")[0]
        if kind not in ("cgroup", "cgroup2"):
            continue
        _, _, device, root, point, *_ = head.split(" ")
        major, minor = device.split(":")
        controllers = [UNIFIED] if kind == "cgroup2" else tail.rpartition(" ")[2].split(",")
        mounts[point] = CgroupMount(
            frozenset(controllers), _unescape(root), _unescape(point), os.makedev(int(major), int(minor))
        )
    return list(mounts.values())


def parse_membership(listing: str) -> dict[str, PurePosixPath]:
    """Map each controller in a /proc/PID/cgroup to the process's group."""
    rows = (line.split(":", 2) for line in listing.split("\n") if line)
    return {name: PurePosixPath(group) for _, names, group in rows for name in names.split(",")}


def visible_mounts() -> list[CgroupMount]:
    """List the cgroup mounts that no other file system covers."""
    mounts = parse_mounts(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))
    return [mount for mount in mounts if _device(mount.point) == mount.device]


def membership(pid: int) -> dict[str, PurePosixPath]:
    try:
        return parse_membership(os.fsdecode(Path(f"/proc/{pid}/cgroup").read_bytes()))
    except FileNotFoundError:  # A kernel built without cgroups.
        return {}


def directory_of(mounts: Iterable[CgroupMount], controller: str, group: PurePosixPath) -> str | None:
    for mount in mounts:
        if controller in mount.controllers and group.is_relative_to(mount.root):
            below = group.relative_to(mount.root)
            if ".." not in below.parts:  # How the kernel spells a group outside our cgroup namespace.
                return str(mount.point / below)
    return None


def unified_group_at(mounts: Iterable[CgroupMount], directory: str) -> PurePosixPath | None:
    """Name the v2 group that a directory shows, if it shows one."""
    path = PurePosixPath(directory)
    for mount in sorted(mounts, key=lambda mount: mount.point, reverse=True):
        if UNIFIED in mount.controllers and path.is_relative_to(mount.point):
            return mount.root / path.relative_to(mount.point)
    return None


def _unescape(field: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _device(path: PurePosixPath) -> int | None:
    try:
        return os.stat(path).st_dev
    except OSError:
        return None
