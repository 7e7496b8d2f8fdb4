"""The plan as an OCI bundle, in a private root that holds only the bundle and `runsc`.

The guest's tree is built on the host, beneath `ROOTFS`, so the host's kernel keeps what is read-only from
being written, and what is hidden from being read, even if gVisor fails. Only its writable directories are
gVisor's own.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

import attrs

from ...plan import Plan
from ...plan.devices import device_parts
from ...plan.host import python_environment
from ...plan.layout import AnyMount, Bind, Entry, Layout, Mask, Scratch, ancestors
from ...plan.runtime import portable_runtime
from ...plan.sizing import CGROUP, sizing_entries, sizing_files
from ...plan.skeleton import PRIVATE, hostname_in
from ...shared.constants import ROOT_CAPABILITIES
from ...shared.messages import BackendSetup, Storage, StorageMount
from ..support import bundle
from . import disk, nvproxy

BUNDLE = "/bundle"
ROOTFS = f"{BUNDLE}/rootfs"
RUNSC = "/runtime/runsc"
STATE = "/tmp/state"
CHECKPOINT = "/checkpoint"

_GVISORS_OWN = ("/proc", "/sys", "/dev", "/dev/pts")
_STORAGE = f"{PRIVATE}/storage"
_SIZING = f"{PRIVATE}/sizing"
# By default a thousand entries stay cached, and each keeps its dead process: 100 MiB of gVisor's heap in all.
# runsc drops the options of a /proc in the bundle, so the agent mounts another.
_PROC_OPTIONS = "dentry_cache_limit=0"
# Each has a socket to the gofer, and all are handed over in one message, which holds 253.
_MOST_RUNSC_MOUNTS = 64
# The agent gives these up before it runs any code. They are for its mounts and its user namespace.
_SETUP_CAPABILITIES = ("SYS_ADMIN", "SETPCAP", "SETFCAP", *ROOT_CAPABILITIES)
_REDIRECT_CAPABILITIES = ("NET_ADMIN", "NET_RAW")


def oci_spec(plan: Plan) -> dict[str, Any]:
    capabilities = [f"CAP_{name}" for name in _SETUP_CAPABILITIES]
    capabilities += (f"CAP_{name}" for name in _REDIRECT_CAPABILITIES if plan.redirect)
    options = ["nosuid", "nodev", "mode=755", f"size={plan.storage_size}"]
    kind, source = ("bind", disk.SOURCE) if plan.on_disk else ("tmpfs", "tmpfs")
    return {
        **({"annotations": disk.mount_hint(options)} if plan.on_disk else {}),
        "ociVersion": "1.0.2",
        "hostname": hostname_in(plan.layout),
        "root": {"path": ROOTFS, "readonly": True},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": bundle.command(
                [plan.python] if plan.python else portable_runtime().command, "guest.agent:main"
            ),
            "env": [f"{name}={value}" for name, value in python_environment().items()],
            "cwd": "/",
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": True,
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": _STORAGE, "type": kind, "source": source, "options": options},
            *(_bind(path, writable) for path, writable in _binds(plan).items()),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "network", "ipc", "uts")],
            **({"devices": nvproxy.devices(plan.gpus)} if plan.gpus else {}),
        },
    }


def _binds(plan: Plan) -> dict[str, bool]:
    """gVisor caches the root as its own, so what the host may change has to be a mount.

    So has a mask: the host's kernel lets another mount namespace, as gVisor's is, rename a mount point.
    """
    later = _left_to_agent(plan)
    grants = [
        m for m in plan.layout.mounts if not isinstance(m, Scratch) and m.granted and m.path not in later
    ]
    # gVisor would otherwise put a tmpfs of no fixed size over an empty /tmp.
    return {"/tmp": False} | {mount.path: isinstance(mount, Bind) and mount.writable for mount in grants}


def _left_to_agent(plan: Plan) -> set[str]:
    """Mounts within a live one, if runsc cannot make them. The agent binds each onto itself."""
    granted = {m.path: m for m in plan.layout.mounts if not isinstance(m, Scratch) and m.granted}
    # The bundle is JSON, which cannot spell a name that is not UTF-8.
    if len(granted) <= _MOST_RUNSC_MOUNTS and all(map(str.isprintable, granted)):
        return set()
    return {path for path, mount in granted.items() if isinstance(mount, Mask) or mount.again}


def _bind(path: str, writable: bool) -> dict[str, Any]:
    options = ["rbind", "nosuid", "nodev", "rw" if writable else "ro"]
    return {"destination": path, "type": "bind", "source": ROOTFS + path, "options": options}


def runtime_layout(
    plan: Plan, runsc: str, *, kvm: bool, saved: Iterable[Bind] = (), disk_image: str | None = None
) -> Layout:
    """The root that `runsc` itself sees. `saved` are the files of a checkpoint to restore."""
    guest: list[Entry | AnyMount] = [*plan.layout.entries, Entry(_STORAGE), Entry("/sys")]
    guest += sizing_entries(plan.policy.limits, _SIZING)
    guest += portable_runtime().binds if plan.image else ()
    for mount in plan.layout.mounts:
        if not isinstance(mount, Scratch):
            guest.append(mount)
        elif isinstance(plan.layout.mount_at(os.path.dirname(mount.path)), Bind):
            guest.append(Mask(mount.path, mount.is_directory))  # what it covers stays out of gVisor's reach
    parts: list[Entry | AnyMount] = [
        *(attrs.evolve(part, path=ROOTFS + part.path) for part in guest),
        *device_parts(["/dev/kvm"] if kvm else []),
        *(plan.gpus.nodes if plan.gpus else ()),
        Entry("/proc"),
        Scratch("/tmp"),
        Scratch(BUNDLE, layered=True),
        Entry(f"{BUNDLE}/config.json", "file", json.dumps(oci_spec(plan)), mode=0o644),
        Bind(RUNSC, runsc, is_directory=False),
        *(attrs.evolve(file, path=f"{CHECKPOINT}/{file.path}") for file in saved),
        *(disk.runtime_parts(plan.id, disk_image) if disk_image else ()),
    ]
    # Current releases keep helper programs beside runsc, and look up the host's CPUs and huge pages.
    helpers = os.path.join(os.path.dirname(runsc), "gvisor-bin")
    extras = {f"{os.path.dirname(RUNSC)}/gvisor-bin": helpers, "/sys": "/sys"}
    parts += (
        Bind(path, os.path.realpath(source)) for path, source in extras.items() if os.path.isdir(source)
    )
    return Layout.of(parts)


def _kind(mount: AnyMount) -> str:
    if isinstance(mount, Scratch):
        return "layered" if mount.layered else "scratch"
    return "runtime"


def agent_setup(plan: Plan) -> BackendSetup:
    """gVisor shows the caller's files as root's, so the agent has the id 0 take the name `sandbox`."""
    scratch = {mount.path for mount in plan.layout.mounts if isinstance(mount, Scratch)}
    above = {parent for path in scratch for parent in ancestors(path)}

    def on_scratch(path: str) -> bool:
        return plan.has_writable_root or path in scratch or not scratch.isdisjoint(ancestors(path))

    mounts: list[StorageMount] = [
        {"path": path, "kind": "runtime"} for path in _GVISORS_OWN if plan.has_writable_root
    ]
    later = _left_to_agent(plan)
    mounts += [
        {"path": mount.path, "kind": _kind(mount)}
        for mount in plan.layout.mounts
        if on_scratch(mount.path) or (later and not later.isdisjoint((mount.path, *ancestors(mount.path))))
    ]
    storage: Storage = {
        "base": _STORAGE,
        "entries": [e.to_plain() for e in plan.layout.entries if on_scratch(e.path) or e.path in above],
        "owners": {"root": plan.user, "sandbox": (0, 0)} if plan.policy.allow_root else None,
        "mounts": mounts,
        "layered_root": plan.has_writable_root,
        "keeps_owners": plan.policy.as_built,
    }
    # gVisor's /dev has no fixed size, and on a read-only one not even /dev/null can be written. The agent's
    # stream can be opened through /proc by whoever owns it, whether or not the agent is dumpable.
    disown = ["/dev", "/dev/net", *(f"/proc/self/fd/{fd}" for fd in range(3))]
    # gVisor's /proc and /sys tell of the whole host, and no file can be added to them.
    covered = sorted(
        {CGROUP if path.startswith(CGROUP) else path for path in sizing_files(plan.policy.limits)}
    )
    return {
        "storage": storage,
        "swap_ids": True,
        "disown": disown,
        "proc_options": "" if plan.gpus else _PROC_OPTIONS,  # runsc's own /proc may have the driver's files
        "covers": {path: _SIZING + path for path in covered},
        "mend_tty": True,
        "netfilter": "iptables",
        **plan.built_setup(moves_directories=True),
    }
