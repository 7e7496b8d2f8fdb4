"""Finding Firecracker and its jailer, and checking that this host can run them."""

from __future__ import annotations

import fcntl
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from ...errors import BackendUnavailableError, printable
from ...host import caller
from ..support.downloaded import find_installed
from . import kernel

KVM = "/dev/kvm"

_REMEDY = "Run `isolate setup firecracker`, or name the makers' release: Firecracker(firecracker=PATH)."
_KVM_GET_API_VERSION, _KVM_API_VERSION = 0xAE00, 12
# The first release that describes its devices by ACPI, which is how a stock kernel finds them.
_OLDEST = (1, 8, 0)
# Before this release, a write that failed part of the way through a vsock packet was repeated whole. That
# takes a packet in several buffers, which this Linux is the first to send (Firecracker's change 5485).
_VSOCK_MENDED, _LINUX_SPLITS_PACKETS = (1, 14, 0), (6, 17)

Version = tuple[int, ...]

# Each advisory, with the first release that has the fault and the first without it, on each branch.
_ADVISORIES: dict[str, tuple[tuple[Version, Version], ...]] = {
    "CVE-2026-1386 (the jailer follows a link)": (((0,), (1, 13, 2)), ((1, 14, 0), (1, 14, 1))),
    "CVE-2026-5747 (a write out of bounds in virtio-pci, which isolate leaves off)": (
        ((1, 13, 0), (1, 14, 4)),
        ((1, 15, 0), (1, 15, 1)),
    ),
}


def locate(name: str, named: str | None = None) -> str | None:
    path = shutil.which(named) if named else find_installed(name) or shutil.which(name)
    return path and os.path.realpath(path)


def find(named: str | None) -> str:
    path = locate("firecracker", named)
    if path is None:
        missing = f"{named} is not an executable file" if named else "firecracker is not on PATH"
        raise BackendUnavailableError(f"The firecracker backend cannot start: {missing}.", _REMEDY)
    _check(path, os.stat(path).st_mtime_ns)
    return path


def check_kernel(firecracker: str, image: Path) -> None:
    version = _check(firecracker, os.stat(firecracker).st_mtime_ns)
    if version < _VSOCK_MENDED and (linux := kernel.version_of(image)) >= _LINUX_SPLITS_PACKETS:
        raise BackendUnavailableError(
            f"Firecracker {_dotted(version)} can corrupt the data that a guest with Linux {_dotted(linux)} "
            "sends to the host.",
            "Get Firecracker 1.14 or later with `isolate setup firecracker --download`, or name a guest "
            "kernel older than 6.17.",
        )


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def find_jailer(named: str | None, firecracker: str) -> str:
    """The two must be of one release, so the one beside Firecracker comes first."""
    directory, name = os.path.split(firecracker)
    beside = os.path.join(directory, name.replace("firecracker", "jailer", 1))
    path = locate("jailer", named or (beside if beside != firecracker and os.path.exists(beside) else None))
    if path is None:
        raise BackendUnavailableError(
            f"Root runs Firecracker under its jailer, and {named or 'jailer'} cannot be found.",
            "Run `isolate setup firecracker`, or name it: Firecracker(jailer=PATH).",
        )
    return path


@functools.cache
def _check(path: str, modified: int) -> Version:
    try:
        done = subprocess.run([path, "--version"], capture_output=True, timeout=60, env={}, check=False)
        with open(path, "rb") as file:
            head = file.read(4096)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailableError(f"`{path} --version` failed: {error}.", _REMEDY) from None
    said = (done.stdout + done.stderr).decode(errors="replace")
    found = re.match(r"Firecracker v(\d+)\.(\d+)\.(\d+)", said)
    version = tuple(map(int, found.groups())) if found else ()
    if version < _OLDEST:
        raise BackendUnavailableError(
            f"{path} is not Firecracker 1.8 or later. It said {printable(said.strip()[:200])!r}.", _REMEDY
        )
    if b"/ld-linux" in head:
        raise BackendUnavailableError(f"{path} needs shared libraries, and its jail has none.", _REMEDY)
    known = [name for name, spans in _ADVISORIES.items() if any(a <= version < b for a, b in spans)]
    if known:
        caller.warn(
            f"Firecracker {_dotted(version)} has a known security advisory: {'; '.join(known)}. "
            "Get a later release with `isolate setup firecracker --download`."
        )
    return version


def check_kvm() -> None:
    try:
        with open(KVM, "r+b", buffering=0) as kvm:
            if fcntl.ioctl(kvm, _KVM_GET_API_VERSION) != _KVM_API_VERSION:
                raise OSError(0, "Unknown version of the interface")
    except PermissionError:
        raise BackendUnavailableError(
            f"The firecracker backend needs KVM, and you may not open {KVM}.",
            "Join the group that owns it (`sudo usermod -aG kvm $USER`) and log in again, or use "
            "backend='gvisor'.",
        ) from None
    except OSError as error:
        raise BackendUnavailableError(
            f"The firecracker backend needs KVM, and this host has none ({KVM}: {error.strerror}).",
            "Enable virtualisation in the firmware, or nested virtualisation for a VM. In a container, pass "
            "the device in. Or use backend='gvisor'.",
        ) from None
