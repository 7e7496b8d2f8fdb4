"""Files on disk: a drive of the VM's own. The host makes it empty, and never mounts or reads into it."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack

from ...plan import Plan
from ...plan.layout import Bind
from ...plan.storage import io_limits
from ...policy import Limits
from ..base import Guest
from ..support.checkpoint_files import copy_sparsely
from ..support.disk import image
from . import contents
from .spec import STORAGE

# Each bucket holds a tenth of a second's worth, which is the most that can pass in a burst.
_REFILLS_PER_SECOND = 10


def make_drive(plan: Plan, until_launched: ExitStack) -> Bind:
    contents.tool("mke2fs", "e2fsprogs")
    return Bind(STORAGE, image.make_ext4(plan, until_launched), False, writable=True)


def copy_drive(id: str, saved: Bind, until_launched: ExitStack) -> Bind:
    path = image.make(id, until_launched)
    with open(saved.source, "rb") as source, open(path, "wb") as target:
        copy_sparsely(source.fileno(), target.fileno(), os.fstat(source.fileno()).st_size)
    return Bind(STORAGE, path, False, writable=True)


def rate_limiter(limits: Limits) -> dict[str, dict[str, int]]:
    """As Firecracker's API takes it. Reads and writes count together."""
    buckets = {}
    for name, rate in ("bandwidth", limits.disk_bandwidth), ("ops", limits.disk_iops):
        if rate:
            size = max(rate // _REFILLS_PER_SECOND, 1)
            buckets[name] = {"size": size, "refill_time": math.ceil(1000 * size / rate)}
    return buckets


def hold(guest: Guest, limits: Limits, drives: Sequence[Bind]) -> None:
    for drive in drives:
        if drive.path == STORAGE:
            held = dict.fromkeys(io_limits(limits), "rate limiter")
            guest.mechanisms = {**guest.mechanisms, "disk": "drive", **held}
            guest.disk_fault = image.fault_of(drive.source)
