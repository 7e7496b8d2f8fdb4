"""Putting a microVM together, and saying why when one does not come up."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from ...errors import BackendUnavailableError, UnsupportedError
from ...plan import Plan
from ...plan.host import python_environment
from ...plan.layout import Bind
from ...policy import values
from ...policy.mount import StrPath
from ...shared import plain
from ..base import Backend, Checkpoint, Guest, HasStartTimeout, Importing, Stream
from ..support import bundle
from ..support.disk import place
from ..support.launcher import CHILD_MODULES
from ..support.launcher.failures import explaining_failures
from ..support.override import override
from . import cache, contents, control, disks, init, initramfs, kernel, mirror, programs, spec, storage
from .machine import KERNEL, Machine, Silence
from .vmm import Parts, Saved, Vmm

_INIT = "backends.firecracker.init"
_MODULES = (*CHILD_MODULES, _INIT)
# Times the kernel's own boot: how long the rest of the start may take, if that is more than `boot_timeout`.
_REST_OF_START = 10
_LEAST_PATIENCE = 5.0


def _path(value: StrPath | None) -> str | None:
    return None if value is None else values.path("Firecracker", value)


def _names(given: Iterable[StrPath]) -> tuple[str, ...]:
    return tuple(
        values.path("Firecracker.include", item) for item in values.items("Firecracker.include", given)
    )


def _seconds(value: float | str) -> float:
    return values.seconds("Firecracker.boot_timeout", value)


@attrs.frozen(kw_only=True)
class Firecracker(Backend, Importing, HasStartTimeout):
    """A microVM: the guest has a kernel of its own, and reaches the host only through KVM and a jailed VMM.

    Attributes:
        kernel: A `vmlinux` or a distribution's `vmlinuz`, if not the one from `isolate setup firecracker`.
        modules: The directory of that kernel's modules, if it is not beside /boot as usual.
        firecracker: The VMM, if not the one that `isolate setup` downloaded or the one on PATH.
        jailer: Its jailer, if not the one beside it. Only a root caller uses it.
        include: More of the system for the root disk: programs by name, and paths beneath /usr.
        boot_timeout: Seconds that the guest's kernel gets to come up.
    """

    name = "firecracker"
    keeps_files_on_disk = True

    kernel: str | None = attrs.field(default=None, converter=_path)
    modules: str | None = attrs.field(default=None, converter=_path)
    firecracker: str | None = attrs.field(default=None, converter=_path)
    jailer: str | None = attrs.field(default=None, converter=_path)
    include: tuple[str, ...] = attrs.field(default=(), converter=_names)
    boot_timeout: float = attrs.field(default=30, converter=_seconds)

    @override
    def with_start_timeout(self, seconds: float) -> Firecracker:
        """Half of the time is left for what comes before the boot."""
        return attrs.evolve(self, boot_timeout=min(self.boot_timeout, seconds / 2))

    @override
    def can_checkpoint(self) -> bool:
        return True

    @override
    def import_checkpoint(self, directory: Path, facts: dict[str, Any]) -> Checkpoint:
        return Saved.imported(directory, facts)

    @override
    @explaining_failures()
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        limits = plan.policy.limits
        if plan.policy.devices:
            raise UnsupportedError("devices: Firecracker cannot pass host devices in. Use backend='process'.")
        program = programs.find(self.firecracker)
        programs.check_kvm()
        control.client_module()
        plan = place.checked(plan.unpacked(cleanup))
        linux = kernel.find(self.kernel, self.modules)
        programs.check_kernel(program, linux.path("image"))
        # With an image, the caller's Python is there only to run the agent.
        layers = disks.root_disks(self.include, with_packages=plan.image is None, etc=plan.etc)
        python = [plan.python] if plan.python else [contents.base_python(), "-I", "-S"]
        read_only = {f"layer{number}": layer for number, layer in enumerate(layers)}
        if plan.image and plan.image_root:
            read_only[spec.IMAGE] = (
                disks.built_image_disk(plan.image, plan.image_root)
                if plan.built
                else disks.image_disk(plan.image, plan.image_root, can_change=plan.image_can_change)
            )
        drives = [Bind(name, _real(record, "disk"), False) for name, record in read_only.items()]
        size, room = spec.Size.of(limits), mirror.Room.needed_by(plan)
        with ExitStack() as until_launched:
            if room:
                drives.append(mirror.make_disk(plan.id, room, until_launched))
            if plan.on_disk:
                drives.append(storage.make_drive(plan, until_launched))
            parts = Parts(
                program=program,
                jailer=self.jailer,
                size=size,
                drives=drives,
                room=room,
                is_current=lambda: disks.root_disks(self.include) == layers,
            )
            vmm = Vmm(plan, parts, [Bind(KERNEL, _real(linux, "image"), False)], until_launched, cleanup)
        orders = spec.orders(plan, {drive.path: initramfs.device(n) for n, drive in enumerate(drives)})
        netfilter = [linux.path(kernel.NETFILTER)] if plan.redirect and kernel.is_complete(linux) else []
        first_steps = initramfs.build(
            [linux.path("modules"), *([linux.path("ext4")] if room or plan.on_disk else []), *netfilter],
            len(layers),
            bundle.command(python, f"{_INIT}:main"),
            python_environment(),
            bundle.pack(*_MODULES) + plain.encode(orders),
        )
        began = time.monotonic()
        speed = (vmm.share or size.cpus) / size.cpus
        limiters = {spec.STORAGE: storage.rate_limiter(limits)}
        records = [linux, *read_only.values()]
        stream = self._boot(vmm.machine, size, first_steps, drives, limiters, records, speed)
        # A machine that was slow to boot, as under emulation, is slow to answer too.
        return vmm.guest(stream, max(_LEAST_PATIENCE, 2 * speed * (time.monotonic() - began)))

    def _boot(
        self,
        machine: Machine,
        size: spec.Size,
        first_steps: bytes,
        drives: Sequence[Bind],
        limiters: Mapping[str, Mapping[str, object]],
        records: Sequence[cache.Record],
        speed: float,
    ) -> Stream:
        began, allowed, booted = time.monotonic(), self.boot_timeout / speed, False
        try:
            files = [(drive.path, drive.writable) for drive in drives]
            machine.boot(size, first_steps, files, began + allowed, limiters)
            machine.console.wait_for(initramfs.BOOTED, began + allowed)
            booted, allowed = True, max(2 * allowed, _REST_OF_START * (time.monotonic() - began))
            machine.console.wait_for(init.LISTENING, began + allowed)
            return machine.connect(began + allowed)
        except control.Refusal as refusal:
            cause, remedy = f"Firecracker did not start the VM: {refusal}.", _CHECK_KVM
        except Silence as silence:
            what = "stopped" if silence.exited else f"was still silent after {allowed:.3g} s"
            cause, remedy = _diagnose(what, booted, machine.console.tail())
        if remedy != kernel.REMEDY:
            for record in records if booted else records[:1]:  # until then only the kernel's are read
                record.check(thoroughly=True)
        raise BackendUnavailableError(f"{cause} {machine.last_words()}", remedy)


_CHECK_KVM = (
    "Some hosts, nested ones above all, have a /dev/kvm that cannot run a stock kernel: use another host, or "
    "backend='gvisor'. Otherwise try another guest kernel, or on a slow host raise "
    "Firecracker(boot_timeout=...)."
)


def _diagnose(what: str, booted: bool, console: str) -> tuple[str, str]:
    if lacking := re.search(f"{init.LACKS} (.*)", console):
        return f"The guest's kernel lacks {lacking[1]}.", kernel.REMEDY
    if not booted:
        return f"KVM never booted the guest's kernel: the VM {what}.", _CHECK_KVM
    return (
        f"The guest's kernel booted, but the VM {what} before the agent had started.",
        "The guest needs Linux 5.14 or later. If limits.memory is very small, raise it. Otherwise act on the "
        "console's message.",
    )


def _real(record: cache.Record, role: str) -> str:
    return os.path.realpath(record.path(role))
