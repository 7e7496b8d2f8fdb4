"""What the host can see of a container on its own kernel. The engine's word for a limit is not taken."""

from __future__ import annotations

import contextlib
import os
from contextlib import ExitStack

import attrs

from ...errors import SHORTAGES
from ...linux import pidfds
from ...linux.cgroups.ceilings import Ceiling, ceilings
from ...linux.cgroups.group import Cgroup, CgroupV1, CgroupV2
from ...linux.meter import ON_DISK, Meter
from ...linux.procfs import NAMESPACES, HostProcess
from ...plan import Plan
from ...shared import libc
from ..base import Guest
from ..support.limits import hold_limits
from . import spec


def from_host(guest: Guest, plan: Plan, pid: int, cleanup: ExitStack) -> bool:
    """Give `guest` its wall, and what holds its memory and CPU. False if its processes are out of reach."""
    try:
        pidfd = libc.pidfd_open(pid)
        cleanup.callback(os.close, pidfd)
        # The engine may count processes in another namespace.
        process = HostProcess(pid, cleanup)
        if not process.read("cmdline").endswith(f"\0{plan.id}\0".encode()):
            return False
        listing = os.fsdecode(process.read("cgroup"))
        root = os.open(f"/proc/{pid}/root", os.O_PATH)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise  # a shortage of ours is no reason to take the engine's word
        return False
    cleanup.callback(os.close, root)
    cleanup.callback(_kill, pidfd)
    limits = plan.policy.limits
    asked = {name: value for name in ("memory", "cpus") if (value := getattr(limits, name))}
    found = ceilings(listing, asked, inherited=False)
    held = {name: _cgroup(found[name]) for name in found if spec.is_as_asked(found[name].value, asked[name])}
    hold_limits(guest, limits, held, Meter(root, cleanup, storage=ON_DISK if plan.on_disk else None))
    claims = {name: asked[name] for name in held}
    guest.wall = attrs.evolve(guest.wall, pid=pid, namespaces=NAMESPACES, cgroup=claims, root="")
    return True


def _cgroup(ceiling: Ceiling) -> Cgroup:
    kind = CgroupV2 if ceiling.file.endswith(".max") else CgroupV1
    return kind({"memory": os.path.dirname(ceiling.file)})


def _kill(pidfd: int) -> None:
    """This works when the engine has died, or the watchdog has paused the agent."""
    with contextlib.suppress(PermissionError):
        pidfds.end(pidfd)
