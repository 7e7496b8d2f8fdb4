"""What a sandbox does not protect against, worked out from what it has. A backend adds its own."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from ..backends.base import WATCHDOG
from ..backends.support.limits import left_to_caller
from ..linux.cgroups.group import CgroupV1
from ..plan.layout import Bind, is_within
from ..plan.sensitive_paths import LANDLOCK_STOPS_SOCKETS
from . import debugging
from .start_check import StartCheck

_KERNEL = {
    "shared": "A fault in the host's kernel, within the allowed system calls, can break the wall.",
    "user-space": "A fault in the user-space kernel, together with one in the host's, can break the wall.",
    "dedicated": "A fault in KVM, or in the VMM together with its jail, can break the wall.",
}
# The Landlock ABI that first has each, and what is left to the other layers without it.
_LANDLOCK_SINCE = {
    3: "truncating files",
    5: "device ioctls",
    6: "signals and abstract sockets",
    9: "connecting to sockets by path",
}


def gaps(start_check: StartCheck) -> dict[str, str]:
    return {**dict(_in_general(start_check)), **dict(_of_mounts(start_check)), **start_check.wall.not_covered}


def _in_general(start_check: StartCheck) -> Iterator[tuple[str, str]]:
    policy, mechanisms = start_check.plan.policy, start_check.guest.mechanisms
    yield "kernel", _KERNEL[start_check.wall.kernel]
    yield "side_channels", "Timing and CPU side channels are not closed."
    yield "results", "The code can forge its own output, value and exit code."
    if start_check.process is None:
        yield "read_back", "The host cannot see the sandbox's processes, so only the agent vouches for them."
    abi = start_check.report["landlock"]
    if start_check.wall.kernel == "shared" and not abi:
        yield "landlock", "This kernel has no Landlock, so no second layer stands behind the mounts."
    elif abi and (lacking := [what for since, what in _LANDLOCK_SINCE.items() if abi < since]):
        yield "landlock", f"Landlock ABI {abi} leaves these to the other layers: {', '.join(lacking)}."
    if policy.limits.memory and mechanisms["memory"] == WATCHDOG:
        unmapped = ", and does not count socket buffers, memfds or System V segments"
        yield "memory", f"A watchdog polls, so it lets a short burst pass{unmapped * start_check.sees_agent}."
    is_v1 = policy.limits.memory and mechanisms["memory"] == CgroupV1.mechanism
    if is_v1 and start_check.wall.kernel == "shared" and start_check.guest.has_loopback:
        yield "socket_buffers", "cgroup v1 does not count TCP and UDP buffers towards limits.memory."
    if policy.limits.cpus and mechanisms["cpus"] == WATCHDOG:
        yield "cpus", "A watchdog polls, so it lets a short burst pass."
    if left := left_to_caller(start_check.guest, policy.limits):
        away = "While the caller is stopped or holds the GIL"
        yield "absent_caller", f"{away}, nothing outside the wall holds {', '.join(left)}."
    lifted = [name for name in ("memory", "cpus", "processes") if getattr(policy.limits, name) is None]
    if lifted:
        yield "unlimited", f"No limit is set on {' or '.join(lifted)}."
    if policy.network.allow:
        yield "allowed_hosts", "An allowed host can receive whatever the code can read."
    if (service := start_check.plan.service) and service.peers:
        yield "peers", f"It can connect to {', '.join(service.peers)}, which may pass on whatever it sends."
    if policy.secrets:
        yield "secrets", "The code can use a secret for all that its hosts allow, and they may echo it."
    if policy.as_built and start_check.report["no_new_privs"]:
        yield "set_id", "This kernel ignores the image's set-id bits and file capabilities."
    elif policy.as_built:
        yield "set_id", "A set-id program of the image can make the code root of the sandbox."
    if policy.devices:
        yield "devices", f"The code reaches the host's drivers for {', '.join(policy.devices)}."
    if gpus := start_check.plan.gpus:
        yield (
            "gpus",
            f"The code reaches the host's NVIDIA driver {gpus.driver_version}, for GPU "
            f"{', '.join(map(str, gpus.indices))}. A fault in that driver can break the wall by itself.",
        )
        yield "gpu_memory", "GPU memory and time are not limited, and are shared with the GPU's other users."
    yield from debugging.gaps(start_check.plan, start_check.guest, start_check.report["core_limit"])


def _of_mounts(start_check: StartCheck) -> Iterator[tuple[str, str]]:
    plan, abi = start_check.plan, start_check.report["landlock"]
    if plan.reaches_host:
        yield "rw_mounts", 'In an "rw" mount, the code can plant files that you later run, and fill the disk.'
    temporary = os.path.realpath(tempfile.gettempdir())
    if any(is_within(temporary, str(grant.mount.source)) for grant in plan.grants):
        yield "temporary_files", f"A mount shows {temporary}, where other sandboxes may keep their files."
    if plan.granted_binds and (start_check.wall.kernel != "shared" or start_check.guest.mirror_size):
        yield (
            "file_locks",
            "The sandbox and the host do not see each other's file locks, so a database in a mount that "
            "both have open can lose rows or be corrupted.",
        )
    if start_check.wall.kernel == "dedicated":
        return  # its mounts are copies
    if any(grant.mount.mode != "copy" and (grant.hidden or grant.protected) for grant in plan.grants):
        yield "replaced_files", "If the host replaces a hidden or protected file, the new one is not covered."
    is_live = any(isinstance(m, Bind) and m.granted and m.is_directory for m in plan.layout.mounts)
    if plan.granted_binds and start_check.wall.kernel == "user-space":
        yield "file_watchers", "A file watcher does not hear the host's changes to a mount. Have it poll."
    if is_live and start_check.wall.kernel == "shared":
        if abi < LANDLOCK_STOPS_SOCKETS and not start_check.wall.grants:
            yield (
                "mounted_sockets",
                (
                    "The code can connect to a host socket that appears later in a mount, or that lies in a "
                    "directory which cannot be listed."
                ),
            )
        if not abi:
            yield "mounted_fifos", 'The code can write to a FIFO in an "ro" mount.'
        status = start_check.status()
        if status and status.has_groups:
            yield "groups", "The caller's supplementary groups stay with the code, and count in its mounts."
