"""Limiting a group's reads and writes on one block device, in both cgroup versions."""

from __future__ import annotations

import os
from collections.abc import Mapping

from . import files, hierarchies

# The controller, in v1 and in v2.
V1, V2 = "blkio", "io"

_UNITS = {"disk_bandwidth": "bps", "disk_iops": "iops"}
# The kernel takes nothing smaller, and reads anything larger as no limit.
_LEAST, _MOST = 2, {"bps": 2**62, "iops": 2**31}


def is_v1() -> bool:
    return V1 in hierarchies.membership(os.getpid())


def whole_disk(device: int) -> str | None:
    """The "major:minor" that a limit has to name. None for a file system with no block device of its own."""
    directory = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    try:
        return files.read(directory, "../dev" if os.path.exists(f"{directory}/partition") else "dev").strip()
    except FileNotFoundError:
        return None


def set_rates(directory: str, disk: str, rates: Mapping[str, int | None]) -> None:
    """Reads and writes each get the rate of that name. None lifts it."""
    is_v2 = os.path.exists(f"{directory}/io.max")
    for name, rate in rates.items():
        unit = _UNITS[name]
        held = rate and min(max(rate, _LEAST), _MOST[unit])
        if is_v2:
            files.write(directory, "io.max", f"{disk} r{unit}={held or 'max'} w{unit}={held or 'max'}")
        else:
            for way in ("read", "write"):
                files.write(directory, f"blkio.throttle.{way}_{unit}_device", f"{disk} {held or 0}")


def write_rate(directory: str, disk: str, name: str) -> int | None:
    """As the kernel has it."""
    unit = _UNITS[name]
    is_v2 = os.path.exists(f"{directory}/io.max")
    text = files.read(directory, "io.max" if is_v2 else f"blkio.throttle.write_{unit}_device")
    for device, *words in map(str.split, text.splitlines()):
        for word in words if device == disk else ():
            if (rate := word.removeprefix(f"w{unit}=")).isdigit():
                return int(rate)
    return None
