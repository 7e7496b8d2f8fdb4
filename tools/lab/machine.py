"""Booting QEMU for one command. Its files have no names, so even SIGKILL leaves nothing behind."""

from __future__ import annotations

import ctypes
import os
import shlex
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from . import debian, initramfs
from .kernel import Kernel
from .plan import HOST_ADDRESS, LabError, Plan
from .relay import relay

# ext4 asks for its checksum by name, so that module is not among its dependencies.
_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "crc32c_generic", "ext4"),
    *("kvm_amd", "overlay", "squashfs", "loop"),
)
_PR_SET_PDEATHSIG = 1


def run(plan: Plan) -> int:
    debian.install_missing(systemd=plan.systemd)
    kernel = Kernel(plan.kernel)
    busybox = next(debian.unpacked("busybox-static").rglob("bin/busybox"))
    modules = [*_MODULES, *(["virtio_net"] if plan.has_network else []), *plan.modules]
    marker = f"\x1e{os.urandom(16).hex()}"
    with ExitStack() as stack:
        initrd = stack.enter_context(tempfile.TemporaryFile())
        initrd.write(initramfs.build(plan, busybox, kernel.modules(modules), marker))
        initrd.flush()
        disk = stack.enter_context(tempfile.TemporaryFile(dir=debian.cache_directory()))
        disk.truncate(plan.disk_mib << 20)
        _format(disk.fileno())
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(3)]
        ours, theirs = zip(*pairs, strict=True)
        fds = [initrd.fileno(), disk.fileno(), *(end.fileno() for end in theirs)]
        qemu = subprocess.Popen(
            [*_arguments(plan, kernel.image, *fds), "-nic", _network(plan, busybox)],
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            stdout=theirs[2],  # QEMU's own complaints join the console.
            stderr=theirs[2],
            start_new_session=True,
            preexec_fn=_dying_with(os.getpid()),
        )
        stack.callback(qemu.wait)
        stack.callback(qemu.kill)
        for end in theirs:
            end.close()
        return relay(plan, marker, *ours)


def _arguments(
    plan: Plan, image: Path, initrd: int, disk: int, out: int, err: int, console: int
) -> list[str]:
    kernel_args = ["console=ttyS0", "panic=-1", "no_timer_check", "cryptomgr.notests"]
    kernel_args += [*([] if plan.show_console else ["quiet"]), *plan.kernel_args]
    argv = [debian.program("qemu-system-x86_64"), "-nodefaults", "-no-user-config", "-no-reboot"]
    # The "max" processor emulates AMD-V, which gives the guest a working KVM on any host.
    argv += ["-accel", "tcg", "-cpu", "max", "-smp", str(plan.cpus), "-m", str(plan.memory_mib)]
    argv += ["-display", "none"]
    argv += ["-kernel", str(image), "-initrd", f"/proc/self/fd/{initrd}", "-append", " ".join(kernel_args)]
    argv += ["-drive", f"file=/proc/self/fd/{disk},format=raw,if=virtio,cache=unsafe"]
    argv += ["-chardev", f"socket,id=console,fd={console}", "-serial", "chardev:console"]
    argv += ["-device", "virtio-serial-pci"]
    for name, fd in (("fd1", out), ("fd2", err)):
        argv += ["-chardev", f"socket,id={name},fd={fd}"]
        argv += ["-device", f"virtserialport,chardev={name},name={name}"]
    for number, share in enumerate(plan.shares):
        path = str(share.resolve()).replace(",", ",,")
        options = "security_model=none,readonly=on,multidevs=remap"
        argv += ["-fsdev", f"local,id=share{number},path={path},{options}"]
        argv += ["-device", f"virtio-9p-pci,fsdev=share{number},mount_tag=share{number}"]
    return argv


def _network(plan: Plan, busybox: Path) -> str:
    """With `restrict`, only the named ports pass."""
    if not plan.has_network:
        return "none"
    connect = f"{shlex.quote(str(busybox))} nc 127.0.0.1".replace(",", ",,")
    options = ["user", "model=virtio-net-pci", "restrict=on", "ipv6=off"]
    options += (f"hostfwd=tcp:127.0.0.1:{port}-:{port}" for port in plan.published)
    options += (f"guestfwd=tcp:{HOST_ADDRESS}:{port}-cmd:{connect} {port}" for port in plan.reached)
    return ",".join(options)


def _format(disk: int) -> None:
    options = ["-q", "-t", "ext4", "-m", "0", "-O", "^has_journal", "-E", "lazy_itable_init,root_owner=0:0"]
    argv = [debian.program("mke2fs"), *options, f"/proc/self/fd/{disk}"]
    done = subprocess.run(argv, pass_fds=[disk], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise LabError(
            f"Cannot format the scratch disk: {done.stderr.strip()}",
            f"Free some space in {debian.cache_directory()}, or change --disk.",
        )


def _dying_with(runner: int) -> Callable[[], None]:
    """Make a `preexec_fn`, which is safe here because the runner has one thread."""
    prctl = ctypes.CDLL(None).prctl

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != runner:  # It died before the signal was asked for.
            os._exit(1)

    return arrange
