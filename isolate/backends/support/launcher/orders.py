"""A layout as the plain data from which `child` builds a root."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ....errors import PolicyError
from ....plan.layout import AnyMount, Bind, Layout, Mask, Scratch
from ....plan.skeleton import hostname_in

if TYPE_CHECKING:
    from ..messages import DevptsMount, HostMount, MountStep, ProcMount, StorageOrders

PROC: ProcMount = {
    "kind": "proc",
    "path": "/proc",
    # These tell of the host, or of the caller's keys.
    "hidden": ["cmdline", "kallsyms", "keys", "key-users", "timer_list"],
    "read_only": ["sys", "sysrq-trigger"],
}
DEVPTS: DevptsMount = {
    "kind": "devpts",
    "path": "/dev/pts",
    "options": "newinstance,ptmxmode=0666,mode=0620,max=256",
}

_BYTES_PER_INODE = 4096
_LEAST_INODES = 4096


def root_orders(
    layout: Layout, storage_size: int, owners: Mapping[str, tuple[int, int]] | None
) -> StorageOrders:
    """All but the mounts."""
    inodes = max(storage_size // _BYTES_PER_INODE, _LEAST_INODES, 2 * len(layout.entries))
    return {
        "hostname": hostname_in(layout),
        "tmpfs_options": f"mode=755,size={storage_size},nr_inodes={inodes}",
        "entries": [entry.to_plain() for entry in layout.entries],
        "owners": None if owners is None else dict(owners),
    }


def mount_step(mount: AnyMount) -> MountStep:
    if isinstance(mount, Bind) and mount.again:
        return {"kind": "again", "path": mount.path, "writable": mount.writable}
    if isinstance(mount, Mask) and mount.granted:
        return {"kind": "mask", "path": mount.path}
    if isinstance(mount, Bind):
        return {
            "kind": "host",
            "path": mount.path,
            "source": mount.source,
            "writable": mount.writable,
            "device": mount.device,
        }
    if isinstance(mount, Scratch) and mount.layered:
        return {"kind": "layered", "path": mount.path}
    return {"kind": "own", "path": mount.path, "writable": isinstance(mount, Scratch)}


def disk_step(source: str) -> HostMount:
    return {"kind": "host", "path": "/", "source": source, "writable": True, "device": False}


def unreachable_mount(cause: str) -> PolicyError:
    return PolicyError(
        f"mounts: cannot {cause}. No link is followed in a source or a target, and a target inside "
        "another mount has to exist there already, as the same kind of file."
    )
