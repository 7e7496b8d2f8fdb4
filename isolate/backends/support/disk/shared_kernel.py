"""The disk of a sandbox that the fork server builds: a loop device where the caller can have one."""

from __future__ import annotations

import os
from contextlib import ExitStack

import attrs

from ....linux.cgroups import Cgroup
from ....plan import Plan
from ....plan.storage import io_limits
from ...base import Guest
from ..launcher.compartment import LaunchSpec
from . import throttle
from .directory import Directory
from .loop_device import LoopDevice


class Disk:
    """Make it before the launch, and launch its `launch_spec`."""

    def __init__(self, plan: Plan, launch_spec: LaunchSpec, cleanup: ExitStack) -> None:
        self._plan = plan
        owner = launch_spec.ids.users.own, launch_spec.ids.groups.own
        wants_sync = throttle.needs_synchronous_writes(plan)
        loop = LoopDevice.make(plan, owner, cleanup, is_synchronous=wants_sync)
        self._is_synchronous = wants_sync and loop is not None
        self._holder = holder = loop or Directory(plan, owner, cleanup)
        source = holder.tree if isinstance(holder, LoopDevice) else holder.path
        self._device = os.stat(source).st_dev
        self.launch_spec = attrs.evolve(
            launch_spec, disk=source, limits_io=bool(io_limits(plan.policy.limits))
        )

    def hold(self, guest: Guest, cgroup: Cgroup | None, cleanup: ExitStack) -> None:
        self._holder.hold(guest)
        throttle.hold(guest, self._plan, cgroup, self._device, cleanup, is_synchronous=self._is_synchronous)
