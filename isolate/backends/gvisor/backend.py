"""Launching `runsc`, itself inside our namespaces, empty root and cgroup."""

from __future__ import annotations

import contextlib
import os
from contextlib import ExitStack

import attrs

from ...errors import UnsupportedError
from ...guest import processes
from ...linux import procfs
from ...linux.idmap import IdMap
from ...linux.meter import Meter, kilobyte_fields
from ...plan import Plan
from ...rootfs.layout import Bind
from .. import bundle
from ..base import WATCHDOG, DescriptorStream, Guest
from ..launcher import installation
from ..launcher.compartment import Blueprint, explaining_failures, launch
from . import spec
from .runsc import Runsc

_MIB = 1024 * 1024
# The hard cap kills the whole sandbox. This much above the limit is left for gVisor's own needs, and for
# what the workload can allocate between two looks.
_HEADROOM = 256 * _MIB
# On the host, each guest process takes a few stub threads, and gVisor has threads of its own.
_HOST_TASKS_PER_PROCESS, _HOST_TASKS = 4, 256


@attrs.frozen(kw_only=True)
class Gvisor:
    """gVisor answers the guest's system calls itself, so the guest never speaks to the host's kernel.

    Attributes:
        runsc: The program to use, if not the `runsc` on PATH.
        platform: runsc's `--platform`, such as "kvm", if not its default.
    """

    name = "gvisor"

    runsc: str | os.PathLike[str] | None = None
    platform: str | None = None

    @explaining_failures()
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        limits = plan.policy.limits
        if plan.policy.devices:
            raise UnsupportedError("devices: gVisor cannot pass host devices in. Use backend='process'.")
        plan = plan.unpacked(cleanup)
        blueprint = self._blueprint(plan)
        # Pipes on stdio are what a restored checkpoint can be given again.
        with ExitStack() as theirs:
            stdin, to_agent = _pipe(theirs, cleanup)
            from_agent, stdout = _pipe(cleanup, theirs)
            compartment = launch(blueprint, stdin, stdout, cleanup)
        meter = Meter(compartment.root, cleanup)
        cgroup = compartment.cgroup if compartment.holds("memory") else None
        return Guest(
            stream=DescriptorStream(from_agent, to_agent),
            plan=plan,
            preamble=bundle.pack(),
            setup=spec.agent_setup(plan),
            wall=compartment.wall(
                blueprint, kernel="user-space", runtime=lambda: _sentry(compartment.pid), root=spec.ROOTFS
            ),
            mechanisms={
                "memory": compartment.mechanism("memory", WATCHDOG),
                "cpus": compartment.mechanism("cpus", WATCHDOG),
                "processes": "rlimit",
                "disk": "tmpfs",
            },
            last_words=compartment.last_words,
            oom_kills=cgroup.oom_kills if cgroup else None,
            memory_in_use=_GuestMemory(meter) if limits.memory else None,
            throttle=meter if limits.cpus and not compartment.holds("cpus") else None,
            patience=10.0,
        )

    def _blueprint(self, plan: Plan) -> Blueprint:
        limits = plan.policy.limits
        runsc = Runsc.find(None if self.runsc is None else os.fspath(self.runsc))
        installation.check_runsc(runsc.path)
        run = ["run", f"--bundle={spec.BUNDLE}", plan.id]
        return Blueprint(
            name=plan.id,
            layout=spec.runtime_layout(plan, runsc.path, kvm=self.platform == "kvm"),
            kernel_mounts=[{"kind": "proc", "path": "/proc", "hidden": [], "read_only": []}],
            storage_size=64 * _MIB,
            ids=IdMap.choose(with_pool=plan.policy.allow_root),
            owner_inside=0,
            id=0,
            image=Bind(spec.ROOTFS, plan.image_root, as_sandbox=True) if plan.image_root else None,
            argv=[spec.RUNSC, f"--root={spec.STATE}", *runsc.flags(self.platform), *run],
            is_runsc=True,
            memory=limits.memory and limits.memory + _HEADROOM,
            processes=limits.processes and limits.processes * _HOST_TASKS_PER_PROCESS + _HOST_TASKS,
            cpus=limits.cpus,
        )


def _sentry(runsc: int) -> int:
    for pid in procfs.children(runsc):
        if processes.read(f"/proc/{pid}/cmdline").startswith(b"runsc-sandbox\0"):
            return pid
    raise ProcessLookupError("runsc has no child called runsc-sandbox")


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    reader.callback(os.close, ends[0])
    writer.callback(os.close, ends[1])
    return ends


class _GuestMemory:
    """The file that backs all guest memory and tmpfs, plus what gVisor's own heap has grown by."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._sentry = 0
        self._file = ""
        self._first_heap = 0

    def __call__(self) -> int:
        if not self._file:
            self._sentry, self._file = self._find_memory_file()
            self._first_heap = self._heap()
        return os.stat(self._file).st_blocks * 512 + max(0, self._heap() - self._first_heap)

    def _heap(self) -> int:
        return kilobyte_fields(processes.read(f"{self._sentry}/status", self._meter.proc), b"RssAnon:") or 0

    def _find_memory_file(self) -> tuple[int, str]:
        for pid in sorted(self._meter.pids()):
            directory = f"/proc/self/fd/{self._meter.proc}/{pid}/fd"
            with contextlib.suppress(FileNotFoundError, PermissionError):
                for name in sorted(os.listdir(directory), key=int):
                    if os.readlink(f"{directory}/{name}").startswith("/memfd:runsc-memory"):
                        return pid, f"{directory}/{name}"
        raise UnsupportedError(
            "limits.memory: this runsc's memory cannot be measured from the host. Use another release of "
            "runsc, or set Limits(memory=None)."
        )
