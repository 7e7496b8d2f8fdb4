"""The full read-back of a running sandbox."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import attrs

from ..backends.base import has_watched_disk
from ..linux import procfs
from ..linux.lsm import is_confining
from ..plan import capabilities
from ..plan.layout import AnyMount, Bind, Mask
from ..policy import Limits
from ..policy.policy import LAYERS
from ..policy.rules import Rules
from ..profiles.seccomp import oci_profile
from .description import Description
from .gaps import gaps
from .start_check import StartCheck

_READ_ON_HOST = ("host_pids", "runtime", "host_uid", "uid_map", "gid_map", "namespaces", "mac")


def describe(start_check: StartCheck, rules: Rules) -> Description:
    plan, process, runtime = start_check.plan, start_check.process, start_check.runtime
    status, label = start_check.status(), start_check.label()
    confinement, mounts = start_check.confinement(status), start_check.mounts()
    has_map = process and "user" in start_check.namespaces
    profile = oci_profile(
        plan.policy.syscalls,
        forbid_setid=plan.reaches_host,
        as_built=plan.policy.as_built,
        watched_disk=has_watched_disk(plan, start_check.guest),
    )
    abi, asked = start_check.report["landlock"], start_check.guest.setup.get("landlock")
    network = _network(start_check, rules)
    return Description(
        id=plan.id,
        backend=start_check.backend,
        image=plan.image,
        kernel=start_check.wall.kernel,
        host_pids=procfs.family(process.pid) if process else [],
        runtime={"pid": runtime.pid, "seccomp_filters": runtime.status().filters} if runtime else None,
        uid_map=process.id_map("uid_map") if process and has_map else [],
        gid_map=process.id_map("gid_map") if process and has_map else [],
        host_uid=min(status.uids) if status else None,
        namespaces=dict(start_check.namespaces),
        capabilities=_capability_names(confinement.capabilities),
        no_new_privs=confinement.no_new_privs,
        seccomp={
            "active": confinement.is_filtered,
            "level": plan.policy.syscalls,
            "sha256": hashlib.sha256(profile_text(profile).encode()).hexdigest(),
            "profile": profile,
        },
        landlock={
            "abi": abi,
            "grants": dict(start_check.wall.grants or (asked["grants"] if asked else ())),
        }
        if abi
        else None,
        mac={"label": label, "enforced": is_confining(label)},
        limits=dict(_limits(start_check, mounts)),
        storage="disk" if plan.on_disk or plan.own_root else "memory",
        mounts=[_mount(start_check, mount, mounts) for mount in plan.layout.mounts],
        network=network,
        layers=[layer for layer in LAYERS if start_check.has(layer)],
        not_covered=gaps(start_check),
        sources={
            **dict.fromkeys(_READ_ON_HOST, "host" if process else "policy"),
            **dict.fromkeys(("capabilities", "no_new_privs", "seccomp"), confinement.source),
            "kernel": "policy",
            "storage": "policy",
            "landlock": "guest",
            "network": "policy" if network["interfaces"] is None else "host",
        },
    )


def profile_text(profile: dict[str, Any]) -> str:
    """The file that is exported, and hashed."""
    return json.dumps(profile, indent=2, sort_keys=True) + "\n"


def _capability_names(mask: int) -> list[str]:
    return [capabilities.NAMES.get(bit, f"capability {bit}") for bit in range(64) if mask >> bit & 1]


def _limits(start_check: StartCheck, mounts: procfs.MountTable) -> Iterator[tuple[str, dict[str, Any]]]:
    """`ceiling` is what was read back. It may leave room for the agent or the runtime."""
    limits, held = start_check.plan.policy.limits, start_check.ceilings()
    for name in attrs.fields_dict(Limits):
        value, ceiling = getattr(limits, name), held.get(name)
        mechanism = None if value is None else start_check.guest.mechanisms.get(name, "caller")
        found: tuple[float | None, str] = (None, "policy")
        if mechanism == "rlimit" and name == "processes":
            found = start_check.process_limit()
        elif name == "disk" and start_check.storage:
            found = start_check.storage_size(mounts)
        elif ceiling:
            found = ceiling.value, "host"
        yield (
            name,
            {
                "value": int(value) if isinstance(value, int) else value,
                "mechanism": mechanism,
                "ceiling": found[0],
                "source": "policy" if found[0] is None else found[1],
                "cgroup": ceiling._asdict() if ceiling else None,
            },
        )


def _mount(start_check: StartCheck, mount: AnyMount, seen: procfs.MountTable) -> dict[str, Any]:
    copied = next(
        (m for m in start_check.plan.policy.mounts if m.target == mount.path and m.mode == "copy"), None
    )
    # Another kernel keeps its own writable directories, whatever the host has beneath them.
    found = seen.options(mount.path) and (start_check.sees_agent or isinstance(mount, Bind | Mask))
    if isinstance(mount, Bind):
        is_writable = not seen.is_read_only(mount.path) if found else mount.writable
        mode, origin, granted = "rw" if is_writable else "ro", mount.source, mount.granted
    elif isinstance(mount, Mask):
        mode, origin, granted = "hidden", None, mount.granted
    else:
        mode, origin, granted = ("copy", str(copied.source), True) if copied else ("private", None, False)
    source = "host" if found else "policy"
    return {"path": mount.path, "mode": mode, "host_path": origin, "granted": granted, "source": source}


def _network(start_check: StartCheck, rules: Rules) -> dict[str, Any]:
    interfaces, lack = None, start_check.lack_of_plain_tcp()
    if start_check.process and "net" in start_check.namespaces:
        lines = start_check.process.read("net/dev").decode(errors="replace").splitlines()[2:]
        interfaces = [line.partition(":")[0].strip() for line in lines]
    return {
        "allow": list(map(str, rules.allowed)),
        "hosts": dict(start_check.plan.policy.network.hosts),
        "secrets": {secret.name: list(secret.hosts) for secret in start_check.plan.policy.secrets},
        "interfaces": interfaces,
        "plain_tcp": bool(start_check.plan.policy.network.allow) and not lack,
        "plain_tcp_lack": lack or None,
    }
