"""Launching `runsc`, itself inside our namespaces, empty root and cgroup."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from ...errors import SnapshotError, UnsupportedError
from ...linux import procfs
from ...linux.idmap import IdMap
from ...plan import Plan
from ...plan.plan import Difference
from ...shared import libc, processes
from ..base import Adapting, Backend, Checkpoint, Exportable, Guest, Importing
from ..support import bundle
from ..support.checkpoint_files import CheckpointFiles
from ..support.launcher import installation
from ..support.launcher.compartment import LaunchSpec, launch
from ..support.launcher.failures import explaining_failures
from ..support.limits import hold_limits
from ..support.override import override
from . import checkpoint, debugging, disk, nvproxy, spec
from .memory import GvisorMeter
from .runsc import Runsc
from .stream import PipeStream

_MIB = 1024 * 1024
# The hard cap kills the whole sandbox. This much above the limit is left for gVisor's own needs, and for
# what the workload can allocate between two looks.
_HEADROOM = 256 * _MIB
# On the host, each guest process takes a few stub threads, and gVisor has threads of its own.
_HOST_TASKS_PER_PROCESS, _HOST_TASKS = 4, 256
_ROUTED_SOCKETS = (
    "gVisor cannot copy a sandbox that has a socket to a bare address outside its loopback, or closed one "
    "within a minute. Connect by name, which `hosts` can pin, or use fork(memory=False)."
)

_SET_ID = Difference(
    "set_id",
    "On the gvisor backend, set-id bits and file capabilities show but give nothing, so sudo and su work "
    "only for root. A file loses them when it is moved. Run the command with user='root'.",
    ("sudo...no new privileges", "effective uid is not 0", "su...Authentication failure"),
)


@attrs.frozen(kw_only=True)
class Gvisor(Backend, Adapting, Importing):
    """gVisor answers the guest's system calls itself, so the guest never speaks to the host's kernel.

    Attributes:
        runsc: The program to use, if not the `runsc` on PATH.
        platform: runsc's `--platform`, such as "kvm", if not its default.
    """

    name = "gvisor"
    keeps_files_on_disk = True
    passes_gpus = True

    runsc: str | os.PathLike[str] | None = None
    platform: str | None = None

    @override
    def adapt(self, plan: Plan) -> Plan:
        return attrs.evolve(plan, differences=(_SET_ID,)) if plan.policy.as_built else plan

    @override
    def can_checkpoint(self) -> bool:
        return self._find_runsc().can_checkpoint

    @override
    def import_checkpoint(self, directory: Path, facts: dict[str, Any]) -> Checkpoint:
        runsc = self._find_runsc()
        if facts != {"runsc": runsc.path, "modified": runsc.modified}:
            raise SnapshotError("runsc has changed, and cannot read another release's checkpoint.")
        return _Saved(self, runsc, CheckpointFiles.imported(directory))

    @override
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        if plan.policy.devices:
            raise UnsupportedError("devices: gVisor cannot pass host devices in. Use backend='process'.")
        debugging.check(plan)
        return self._start(plan, cleanup, None)

    def _find_runsc(self) -> Runsc:
        return Runsc.find(None if self.runsc is None else os.fspath(self.runsc))

    @explaining_failures()
    def _start(self, plan: Plan, cleanup: ExitStack, saved: CheckpointFiles | None) -> Guest:
        limits, runsc = plan.policy.limits, self._find_runsc()
        plan = plan.unpacked(cleanup)
        flags = runsc.flags(self.platform, redirects=bool(plan.redirect))
        flags += nvproxy.flags(runsc, plan.gpus) if plan.gpus else []
        command = [spec.RUNSC, f"--root={spec.STATE}", *flags]
        if plan.on_disk:
            plan = disk.checked(plan, runsc)
        with ExitStack() as theirs:
            image = disk.make_image(plan, theirs) if plan.on_disk else None
            launch_spec = self._launch_spec(plan, runsc.path, command, saved, image)
            # Pipes on stdio are what a restored checkpoint can be given again.
            stdin, to_agent = _pipe(theirs, cleanup)
            from_agent, stdout = _pipe(cleanup, theirs)
            compartment = launch(launch_spec, stdin, stdout, cleanup)
        pidfd = libc.pidfd_open(compartment.pid)
        cleanup.callback(os.close, pidfd)

        def save() -> _Saved:
            with CheckpointFiles().being_filled() as saved_files:
                checkpoint.save(pidfd, command, plan.id, saved_files)
            return _Saved(self, runsc, saved_files)

        def last_words() -> str:
            words = compartment.last_words()
            is_routed = plan.redirect and plan.redirect["sources"]
            return f"{words} {_ROUTED_SOCKETS}" if is_routed and "restoring container" in words else words

        guest = Guest(
            stream=PipeStream(from_agent, to_agent),
            plan=plan,
            preamble=b"" if saved else bundle.pack(sources=plan.needs_new_python),
            setup=spec.agent_setup(plan) | debugging.agent_setup(plan),
            wall=compartment.wall(
                launch_spec,
                kernel="user-space",
                runtime=lambda: _sentry(compartment.pid),
                root=spec.ROOTFS,
                not_covered=debugging.not_covered(plan),
            ),
            mechanisms={"processes": "rlimit", "disk": "tmpfs"},
            last_words=last_words,
            checkpoint=None if plan.gpus else save,
            restored=bool(saved),
            preloaded=bool(saved),
            reply_timeout=10.0,
        )
        meter = GvisorMeter(compartment.root, cleanup)
        cleanup.callback(meter.kill_together)
        hold_limits(guest, limits, compartment.cgroups, meter)
        if image:
            disk.hold(guest, image)
        return guest

    def _launch_spec(
        self, plan: Plan, runsc: str, command: list[str], saved: CheckpointFiles | None, image: str | None
    ) -> LaunchSpec:
        limits, files = plan.policy.limits, saved.binds().values() if saved else ()
        installation.check_runsc(runsc)
        verb = ["restore", f"--image-path={spec.CHECKPOINT}"] if saved else ["run"]
        tree, image_ids = plan.image_at(spec.ROOTFS)
        return LaunchSpec(
            name=plan.id,
            layout=spec.runtime_layout(
                plan, runsc, kvm=self.platform == "kvm", saved=files, disk_image=image
            ),
            kernel_mounts=[{"kind": "proc", "path": "/proc", "hidden": [], "read_only": []}],
            storage_size=64 * _MIB,
            ids=IdMap.choose(with_pool=plan.policy.allow_root),
            owner_inside=0,
            id=0,
            image=tree,
            image_ids=image_ids,
            argv=[*command, *verb, f"--bundle={spec.BUNDLE}", plan.id],
            is_runsc=True,
            memory=limits.memory and limits.memory + _HEADROOM,
            processes=limits.processes and limits.processes * _HOST_TASKS_PER_PROCESS + _HOST_TASKS,
            cpus=limits.cpus,
        )


@attrs.frozen
class _Saved(Checkpoint, Exportable):
    name = Gvisor.name

    backend: Gvisor
    runsc: Runsc
    saved_files: CheckpointFiles

    @override
    def discard(self) -> None:
        self.saved_files.discard()

    @override
    def export(self, directory: Path) -> dict[str, Any]:
        self.saved_files.export(directory)
        return {"runsc": self.runsc.path, "modified": self.runsc.modified}

    @override
    def suits(self, plan: Plan) -> bool:
        return self.saved_files.is_intact and self.backend._find_runsc() == self.runsc

    @override
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        return self.backend._start(plan, cleanup, self.saved_files)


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
