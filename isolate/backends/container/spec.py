"""A sandbox as a request to the engine. Nothing here acts, or needs Linux."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from ...errors import UnsupportedError
from ...host import leftovers
from ...host.engine import Engine
from ...plan import Plan
from ...plan.layout import Bind, Layout
from ...policy import Limits
from ...profiles.seccomp import agents_level, oci_profile
from ...shared.constants import SPARE_PROCESSES
from ...shared.messages import BackendSetup
from ..support import bundle
from ..support.launcher.orders import DEVPTS, PROC, mount_step, root_orders

if TYPE_CHECKING:
    from ..support.disk.directory import Directory
    from ..support.messages import ContainerOrders, ContainerReport

LABEL = "isolate.sandbox"
OWNER_LABEL = "isolate.owner"
CPU_PERIOD = 100_000

# What the agent needs in order to build its root. It shuts them before it runs any code.
SETUP_CALLS = (
    *("unshare", "sethostname", "setdomainname"),
    *("mount", "umount2", "pivot_root", "open_tree", "move_mount", "mount_setattr"),
)
_LEAST_QUOTA = 1000


@attrs.frozen(kw_only=True)
class Contents:
    """What goes into one container.

    Attributes:
        plan: As for `Guest`.
        image: The engine's own name for the root that the first process starts in.
        python: The program that it runs, with `python_arguments` before ours.
        user: The user and group that it starts as.
        binds: The host's paths, and where the first process finds them.
        orders: What `inside` is to build.
        setup: As for `Guest`.
        not_covered: As for `Wall`.
        disk: The host directory that holds its files, if they are on disk.
    """

    plan: Plan
    image: str
    python: str
    python_arguments: Sequence[str] = ()
    environment: Mapping[str, str]
    user: tuple[int, int]
    binds: Sequence[Bind] = ()
    orders: ContainerOrders
    setup: BackendSetup
    not_covered: Mapping[str, str] = attrs.field(factory=dict)
    disk: Directory | None = None


def orders(plan: Plan, layout: Layout, *, swapped: tuple[int, int]) -> ContainerOrders:
    """With `allow_root`, the container's root trades places with the uid and gid in `swapped`."""
    allow_root = plan.policy.allow_root
    return {
        **root_orders(layout, plan.storage_size, plan.owners if allow_root else None),
        "all_ids": allow_root,
        "swapped": swapped,
        "as_built": plan.policy.as_built,
        "subordinate": None,
        "proc": PROC,
        "image": None,
        "mounts": [*map(mount_step, layout.mounts), DEVPTS],
        "first_is_image": plan.image_root is not None,
        "writable_root": plan.has_writable_root,
    }


def seccomp_profile(plan: Plan) -> dict[str, Any]:
    profile = oci_profile(
        agents_level(plan.policy.syscalls), netfilter=bool(plan.redirect), as_built=plan.policy.as_built
    )
    rules = [
        {**rule, "names": names}
        for rule in profile["syscalls"]
        if (names := [name for name in rule["names"] if name not in SETUP_CALLS])
    ]
    rules.append({"names": list(SETUP_CALLS), "action": "SCMP_ACT_ALLOW"})
    # Docker 20.10 drops the default errno. Threads depend on the first of these, and `inside` on the second.
    absent = {"action": "SCMP_ACT_ERRNO", "errnoRet": profile["defaultErrnoRet"]}
    return {**profile, "syscalls": [*rules, {"names": ["clone3", "vmsplice"], **absent}]}


def request(engine: Engine, contents: Contents, limits: Limits, seccomp: str) -> dict[str, Any]:
    """The body of a request to create. The SDK's own helper would add the caller's proxy variables."""
    python = [contents.python, *contents.python_arguments]
    program, *arguments = bundle.command(python, "backends.container.inside:main")
    privileges = [] if contents.plan.policy.as_built else ["no-new-privileges"]
    host: dict[str, Any] = {
        "NetworkMode": "none",
        "IpcMode": "private",
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "CapAdd": _capabilities(contents),
        "SecurityOpt": [*privileges, f"seccomp={seccomp}", *_labels(engine)],
        # The stream would otherwise be written to the host's disk.
        "LogConfig": {"Type": "none"},
        "Init": False,
        "AutoRemove": True,
        **_resources(engine, limits),
        **_binds(contents.binds),
    }
    if contents.plan.gpus and not engine.rootless:  # only a rootful engine has a device cgroup
        host["DeviceCgroupRules"] = [f"c {number} rw" for number in contents.plan.gpus.device_numbers()]
    runs_callers_image = "image" in contents.orders
    if runs_callers_image:
        host["Tmpfs"] = {"/tmp": ""}  # the root is put together there, and an image may have none
    if engine.info.get("CgroupVersion") == "2":
        host["CgroupnsMode"] = "private"  # the daemon's default may be "host", where `inside` reads no limits
    if engine.kind == "podman":  # where these have defaults in containers.conf
        host |= {"PidMode": "private", "UsernsMode": "host"}
    return {
        "Image": contents.image,
        "Entrypoint": [program],
        # The id is there so that the host can be sure of which process is the agent.
        "Cmd": [*arguments, contents.plan.id],
        "Env": [f"{name}={value}" for name, value in contents.environment.items()],
        "User": "{}:{}".format(*contents.user),
        "WorkingDir": "/",
        "Labels": {LABEL: contents.plan.id, OWNER_LABEL: leftovers.stamp()},
        # Only where there may be one to turn off: Podman 4 would set a timer for it all the same.
        **({"Healthcheck": {"Test": ["NONE"]}} if runs_callers_image else {}),
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "HostConfig": host,
    }


def _capabilities(contents: Contents) -> list[str]:
    """Only what it takes to write the id maps. None of them reaches into the agent's own namespace."""
    if contents.orders["all_ids"]:
        return ["SETFCAP", "SETGID", "SETUID"]
    return ["SETFCAP"] if contents.user[0] == 0 else []


def _labels(engine: Engine) -> list[str]:
    """The engines' stock AppArmor and SELinux policies forbid the agent's mounts, and the caller's files."""
    options = {"apparmor": "apparmor=unconfined", "selinux": "label=disable"}
    return [option for name, option in options.items() if has_feature(engine, name)]


def has_feature(engine: Engine, name: str) -> bool:
    return any(option.split(",")[0] == f"name={name}" for option in engine.info.get("SecurityOptions") or ())


def _resources(engine: Engine, limits: Limits) -> dict[str, int]:
    """An engine may drop any of these in silence, so they are checked once it has started."""
    resources = {"PidsLimit": limits.processes + SPARE_PROCESSES if limits.processes else -1}
    if limits.memory:
        resources |= {"Memory": limits.memory, "MemorySwap": limits.memory}
    if limits.cpus and (quota := round(limits.cpus * CPU_PERIOD)) >= _LEAST_QUOTA:
        resources |= {"CpuPeriod": CPU_PERIOD, "CpuQuota": quota}
    return {} if engine.info.get("CgroupDriver") == "none" else resources


def swap_gap(limits: Limits, report: ContainerReport) -> dict[str, str]:
    """An engine that cannot limit swap drops `MemorySwap`, and keeps `Memory`.

    The container's cgroup tells, since Podman's `SwapLimit` is always false on cgroup v2.
    """
    if not limits.memory or not is_as_asked(report["memory"], limits.memory) or report["swap_is_held"]:
        return {}
    return {"swap": "The engine cannot limit swap, so limits.memory does not count what is swapped out."}


def is_as_asked(found: float, asked: float) -> bool:
    """Whether a cgroup's figure is this limit, give or take the kernel's rounding."""
    return asked * 0.99 <= found <= asked * 1.001


def _binds(binds: Sequence[Bind]) -> dict[str, list[Any]]:
    """Podman joins a mount's fields with commas, and every engine splits the short form at colons."""
    forms: dict[str, list[Any]] = {"Mounts": [], "Binds": []}
    for bind in binds:
        paths = bind.source + bind.path
        if not paths.isprintable() or (":" in paths and re.search('[,"=]', paths)):
            raise UnsupportedError(
                f"mounts: an engine cannot be given the path {bind.source!r}. Rename it, or use mode='copy'."
            )
        if re.search('[,"=]', paths):
            forms["Binds"].append(f"{bind.source}:{bind.path}:{'rw' if bind.writable else 'ro'}")
        else:
            mount = {"Source": bind.source, "Target": bind.path, "ReadOnly": not bind.writable}
            forms["Mounts"].append({"Type": "bind", **mount})
    return forms
