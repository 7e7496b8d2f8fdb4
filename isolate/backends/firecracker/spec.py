"""The plan as a machine: its size, and the orders for its PID 1."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from ...plan import Plan
from ...plan.devices import device_parts
from ...plan.layout import AnyMount, Bind, Layout, ancestors
from ...plan.skeleton import SANDBOX_ID
from ...policy import Limits
from ...shared.constants import SPARE_PROCESSES
from ...shared.messages import BackendSetup
from ..support.launcher.orders import DEVPTS, PROC, mount_step, root_orders
from . import init

if TYPE_CHECKING:
    from ..support.messages import VmOrders

MIB = 1024 * 1024

# The drives besides the layers of the root disk.
IMAGE, MIRROR, STORAGE = "image", "mirror", "storage"

KERNEL_ARGUMENTS = (
    *("console=ttyS0", "quiet", "reboot=k", "panic=-1", "pci=off", "swiotlb=noforce"),
    # One large allocation is then killed for memory, as on a shared kernel, rather than refused.
    "sysctl.vm.overcommit_memory=1",
    # Otherwise each session gets an equal share, whatever the agent's priority.
    "noautogroup",
    # Each of these saves a probe or a self-test.
    *("i8042.nokbd", "i8042.noaux", "i8042.nomux", "i8042.nopnp", "no_timer_check", "cryptomgr.notests"),
)

_MOST_CPUS = 32
# The guest's kernel needs this much beside the workload, and a fortieth for its tables of pages.
_KERNEL_MEMORY, _TABLES = 96 * MIB, 40


@attrs.frozen
class Size:
    cpus: int
    memory_mib: int

    @classmethod
    def of(cls, limits: Limits) -> Size:
        """No larger than the host: the guest spends time and memory even on what it never uses."""
        cpus = min(len(os.sched_getaffinity(0)), _MOST_CPUS, math.ceil(limits.cpus or _MOST_CPUS))
        hosts = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(limits.memory or hosts, hosts)
        return cls(cpus, math.ceil((memory + memory // _TABLES + _KERNEL_MEMORY) / MIB))


def orders(plan: Plan, devices: Mapping[str, str]) -> VmOrders:
    """`devices` are the guest's names for the drives.

    The root disk has each of the system's files at its host path, and the mirror each at its guest path.
    """
    limits, mirror_device = plan.policy.limits, devices.get(MIRROR)
    image = [mount_step(Bind("/", init.IMAGE))] if plan.image else []
    mounts = [_copied(mount) for mount in plan.layout.mounts]
    layout = Layout.of([*plan.layout.entries, *mounts, *device_parts()])
    return {
        **root_orders(layout, plan.storage_size, plan.owners),
        "mounts": [*image, PROC, DEVPTS, *map(mount_step, layout.mounts)],
        "first_is_image": bool(image),
        "writable_root": plan.has_writable_root,
        "as_built": plan.policy.as_built,
        "image_device": devices.get(IMAGE),
        "storage_device": devices.get(STORAGE),
        "id": 0 if plan.policy.allow_root else SANDBOX_ID,
        "mount_points": _mount_points(plan.layout),
        "mirror": {"device": mirror_device, "entries": plan.mirror_entries()} if mirror_device else None,
        "cgroup": {
            "memory.max": str(min(limits.memory, 2**62)) if limits.memory else "max",
            "pids.max": str(min(limits.processes + SPARE_PROCESSES, 2**22)) if limits.processes else "max",
        },
        "seed": os.urandom(32),
    }


def _copied(mount: AnyMount) -> AnyMount:
    if isinstance(mount, Bind) and mount.granted:
        return attrs.evolve(mount, source=init.MIRROR + mount.path)
    return mount


def _mount_points(layout: Layout) -> dict[str, bool]:
    """What the root disk must have, for all that it holds only a part of the host's files."""
    by_path = {mount.path: mount for mount in layout.mounts}
    points = {"/tmp": True}
    for mount in layout.mounts:
        outer = next((by_path[path] for path in ancestors(mount.path) if path in by_path), None)
        if isinstance(outer, Bind) and not outer.granted:
            points[outer.source + mount.path[len(outer.path) :]] = mount.is_directory
        if isinstance(mount, Bind) and not mount.granted:
            points[mount.source] = mount.is_directory
    return points


def agent_setup(has_mirror: bool) -> BackendSetup:
    return {
        "netfilter": "nftables",
        "oom_counter": f"/proc/self/fd/{init.OOM_COUNTER_FD}",
        "mirror": f"/proc/self/fd/{init.MIRROR_FD}" if has_mirror else None,
    }
