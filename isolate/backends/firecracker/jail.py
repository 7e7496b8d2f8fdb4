"""Starting the VMM confined: by Firecracker's jailer for a root caller, and else by our own namespaces.

Either way it starts from the fork server, in an empty root held in memory, so nothing is left on the host.
"""

from __future__ import annotations

import os
import resource
import secrets
from collections.abc import Sequence
from contextlib import ExitStack

import attrs

from ...linux import procfs
from ...linux.idmap import IdMap, Ids, is_privileged
from ...plan.devices import device_parts
from ...plan.layout import AnyMount, Bind, Entry, Layout, Scratch
from ...plan.skeleton import SANDBOX_ID
from ..base import Wall
from ..support.launcher.compartment import Compartment, LaunchSpec, launch
from ..support.launcher.orders import PROC
from . import programs
from .spec import MIB, Size

# The VM's files, relative to the VMM's root. A snapshot records these names, so they never vary.
HOME = "vm"
API_SOCKET = "api.sock"

# For Firecracker's own heap and threads, the host's tables for the guest's pages, and the files in its root.
_OVERHEAD, _SPARE_THREADS, _STORAGE = 128 * MIB, 16, 64 * MIB


@attrs.frozen
class Jail:
    """`home` is a descriptor of the VM's directory."""

    compartment: Compartment
    home: int
    wall: Wall


def start(
    id: str,
    firecracker: str,
    jailer: str | None,
    files: Sequence[Bind],
    size: Size,
    cpus: float | None,
    largest_file: int,
    console: int,
    cleanup: ExitStack,
) -> Jail:
    """`files` go in the VM's directory, by their paths. `cpus` is a share that the host has to hold.

    `largest_file` bounds what a subverted VMM could write to the host's disk, through each writable file.
    """
    ids = _distinct_ids() if is_privileged() else IdMap.choose(with_pool=False)
    arguments = ["--api-sock", f"{HOME}/{API_SOCKET}", "--level", "Error"]
    parts: list[Entry | AnyMount] = [Bind("/firecracker", firecracker, is_directory=False)]
    if is_privileged():
        root = f"/jail/firecracker/{id}/root"
        parts += (
            Bind("/jailer", programs.find_jailer(jailer, firecracker), is_directory=False),
            Scratch(root),
        )
        argv = ["/jailer", "--id", id, "--exec-file", "/firecracker", "--chroot-base-dir", "/jail"]
        argv += ["--uid", str(ids.users.own), "--gid", str(ids.groups.own)]
        argv += [
            "--resource-limit",
            "no-file=2048",
            "--resource-limit",
            f"fsize={largest_file}",
            "--",
            *arguments,
        ]
    else:
        root, argv = "", ["/firecracker", "--id", id, *arguments]
        parts += device_parts([programs.KVM])
    if os.uname().machine == "aarch64":  # Firecracker describes the host's caches to the guest
        parts.append(Bind("/sys/devices/system/cpu", "/sys/devices/system/cpu"))
    parts += [Scratch(f"{root}/{HOME}"), Entry("/proc")]
    parts += (attrs.evolve(file, path=f"{root}/{HOME}/{file.path}") for file in files)
    # The jailer reads /proc before it shuts it out. The watchdog needs it to measure and pause the VMM.
    launch_spec = LaunchSpec(
        name=id,
        layout=Layout.of(parts),
        kernel_mounts=[PROC] if root or cpus else [],
        storage_size=_STORAGE,
        ids=ids,
        owner_inside=SANDBOX_ID,
        id=0 if root else SANDBOX_ID,
        owners={"root": (0, 0), "sandbox": (ids.users.own, ids.users.own)} if root else None,
        argv=argv,
        keeps_root=bool(root),
        memory=size.memory_mib * MIB + _OVERHEAD,
        processes=size.cpus + _SPARE_THREADS,
        cpus=cpus,
    )
    with open(os.devnull, "rb") as nothing:
        compartment = launch(launch_spec, nothing.fileno(), console, cleanup)
    if not root:
        resource.prlimit(compartment.pid, resource.RLIMIT_FSIZE, (largest_file, largest_file))
    home = os.open(f".{root}/{HOME}", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=compartment.root)
    cleanup.callback(os.close, home)

    def find_vmm() -> int:
        for pid in procfs.children(compartment.pid) if root else [compartment.pid]:
            return pid
        raise ProcessLookupError("Firecracker has exited")

    return Jail(compartment, home, compartment.wall(launch_spec, kernel="dedicated", runtime=find_vmm))


def _distinct_ids() -> IdMap:
    """Anywhere in an unused block, so that no two VMs are likely to meet. The next id is for its parent."""
    block = IdMap.choose(with_pool=True)
    sides = block.users, block.groups
    offset = 2 * secrets.randbelow(max(1, min(side.pool_size for side in sides) // 2))
    return IdMap(*(Ids(side.own + offset) for side in sides))
