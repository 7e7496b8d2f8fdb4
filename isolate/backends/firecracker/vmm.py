"""A confined VMM for one plan, whether it boots or is restored, and the `Guest` that it becomes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from ...errors import BackendUnavailableError, SandboxClosedError, SnapshotError
from ...linux.meter import Meter
from ...plan import Plan
from ...plan.layout import Bind
from ..base import Checkpoint, Exportable, Guest, Stream
from ..support.checkpoint_files import CheckpointFiles
from ..support.launcher.failures import explaining_failures
from ..support.limits import hold_limits
from ..support.override import override
from . import control, jail, mirror, snapshot, spec, storage
from .machine import Console, Machine, Silence

# Times the guest's reply timeout. Its memory is read in as it is touched, so a copy is slow at first.
_RESTORE_ALLOWANCE = 6
_COPY = {spec.MIRROR: mirror.copy_disk, spec.STORAGE: storage.copy_drive}


@attrs.frozen(kw_only=True)
class Parts:
    """What a microVM is made of. `is_current` says whether a new start would take the same root disks."""

    program: str
    jailer: str | None
    size: spec.Size
    drives: Sequence[Bind]
    room: mirror.Room | None
    is_current: Callable[[], bool]


class Vmm:
    def __init__(
        self, plan: Plan, parts: Parts, files: Sequence[Bind], until_launched: ExitStack, cleanup: ExitStack
    ) -> None:
        """`files` are what it needs beside its drives."""
        self._plan, self._parts, self._cleanup = plan, parts, cleanup
        cpus = plan.policy.limits.cpus
        self.share = cpus if cpus and cpus < parts.size.cpus else None
        ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        cleanup.callback(os.close, ours)
        until_launched.callback(os.close, theirs)
        files = [*files, *parts.drives, snapshot.outlet(plan.id, until_launched)]
        sizes = (os.path.getsize(drive.source) for drive in parts.drives if drive.writable)
        largest = max([parts.size.memory_mib * spec.MIB, *sizes])
        self._cell = jail.start(
            plan.id, parts.program, parts.jailer, files, parts.size, self.share, largest, theirs, cleanup
        )
        self.machine = Machine(self._cell, Console(ours), cleanup)

    def guest(self, stream: Stream, reply_timeout: float, *, restored: bool = False) -> Guest:
        parts, machine, compartment = self._parts, self.machine, self._cell.compartment

        def save() -> Saved:
            return Saved(
                parts,
                snapshot.save(machine, parts.drives, parts.size.memory_mib, reply_timeout),
                reply_timeout,
            )

        guest = Guest(
            stream=stream,
            plan=self._plan,
            setup=self._plan.built_setup() | spec.agent_setup(bool(parts.room)),
            wall=self._cell.wall,
            mechanisms={
                "memory": "microVM",
                **({} if self.share else {"cpus": "microVM"}),
                "processes": "guest cgroup",
                "disk": "tmpfs",
            },
            last_words=machine.last_words,
            oom_kills=compartment.cgroup.oom_kills if compartment.cgroup else None,
            checkpoint=save,
            restored=restored,
            preloaded=restored,
            reconnect=lambda: _reconnect(machine, reply_timeout),
            mirror_size=parts.room.size if parts.room else None,
            reply_timeout=reply_timeout,
        )
        # Only a VMM that is held to a share is sure to have a /proc.
        meter = Meter(compartment.root, self._cleanup) if self.share else None
        hold_limits(guest, self._plan.policy.limits, compartment.cgroups, meter)
        storage.hold(guest, self._plan.policy.limits, parts.drives)
        return guest


@attrs.frozen
class Saved(Checkpoint, Exportable):
    name = "firecracker"

    parts: Parts
    saved_files: CheckpointFiles
    reply_timeout: float

    @override
    def discard(self) -> None:
        self.saved_files.discard()

    @override
    def export(self, directory: Path) -> dict[str, Any]:
        parts = self.parts
        self.saved_files.export(directory)
        shared = [drive.source for drive in parts.drives if not (directory / drive.path).exists()]
        return {
            "program": parts.program,
            "jailer": parts.jailer,
            "size": attrs.astuple(parts.size),
            "drives": [(drive.path, drive.source, drive.writable) for drive in parts.drives],
            "room": parts.room and tuple(parts.room),
            "reply_timeout": self.reply_timeout,
            "stamps": {path: _stamp(path) for path in (parts.program, *shared)},
        }

    @classmethod
    def imported(cls, directory: Path, facts: dict[str, Any]) -> Saved:
        if any(_stamp(path) != stamp for path, stamp in facts["stamps"].items()):
            raise SnapshotError("Firecracker, or a root disk in the cache, has changed.")
        parts = Parts(
            program=facts["program"],
            jailer=facts["jailer"],
            size=spec.Size(*facts["size"]),
            drives=[
                Bind(path, source, False, writable=writable) for path, source, writable in facts["drives"]
            ],
            room=facts["room"] and mirror.Room(*facts["room"]),
            is_current=lambda: False,  # it is nobody's template
        )
        return cls(parts, CheckpointFiles.imported(directory), facts["reply_timeout"])

    @override
    def suits(self, plan: Plan) -> bool:
        ours, needed = self.parts.room, mirror.Room.needed_by(plan)
        has_room = not needed or bool(ours and ours.will_do_for(needed))
        return has_room and self.saved_files.is_intact and self.parts.is_current()

    @override
    @explaining_failures()
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        plan, files = plan.unpacked(cleanup), self.saved_files.binds()
        with ExitStack() as until_launched:
            drives = [
                _COPY[drive.path](plan.id, files.pop(drive.path), until_launched)
                if drive.writable
                else files.pop(drive.path, drive)
                for drive in self.parts.drives
            ]
            vmm = Vmm(
                plan, attrs.evolve(self.parts, drives=drives), [*files.values()], until_launched, cleanup
            )
        machine, deadline = vmm.machine, time.monotonic() + self.reply_timeout * _RESTORE_ALLOWANCE
        try:
            machine.load_snapshot(deadline)
            machine.thaw(deadline)
            return vmm.guest(machine.connect(deadline), self.reply_timeout, restored=True)
        except (control.Refusal, Silence) as error:
            raise BackendUnavailableError(
                f"Firecracker could not restore its snapshot: {error}. {machine.last_words()}",
                "If Firecracker was just upgraded, start anew. Else use fork(memory=False), or no preload.",
            ) from None


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _reconnect(machine: Machine, reply_timeout: float) -> Stream:
    try:
        return machine.connect(time.monotonic() + reply_timeout)
    except (Silence, control.Refusal):
        raise SandboxClosedError(f"The microVM's agent cannot be reached. {machine.last_words()}") from None
