"""For an engine that lacks this machine's files: everything comes from images."""

from __future__ import annotations

import struct
from contextlib import ExitStack
from typing import TYPE_CHECKING

import attrs

from ...errors import BackendUnavailableError, PolicyError, UnsupportedError, WeakerIsolationWarning
from ...host import caller
from ...host.engine import Engine
from ...plan import Plan
from ...plan.devices import device_parts
from ...plan.layout import Bind, Layout, Scratch
from ...plan.sizing import sized
from ...plan.skeleton import SANDBOX_ID
from ...policy import Limits, Policy
from ...profiles.seccomp import compile_filter
from ...shared.messages import BackendSetup
from ..base import Guest
from . import agent_image, images, spec

if TYPE_CHECKING:
    from ..support.messages import ContainerReport, ImageOrders

USE_REMOTE = "If it has other files, give an image, with backend=Container(remote=True)."
_IMAGE_RUNS_FIRST = (
    "This Python cannot run on the engine, so the image's own python3 builds the inner wall, and a hostile "
    "image is held only by the engine's. Name an image that you trust for that, as in "
    "Container(agent_image='python:3.13-slim')."
)

# Each architecture's audit token, and its numbers for those of `spec.SETUP_CALLS` that it has of old.
_ARCHITECTURES = {
    "x86_64": (0xC000003E, (272, 170, 171, 165, 166, 155)),
    "aarch64": (0xC00000B7, (97, 161, 162, 40, 39, 41)),
}
_SOCKET = {"x86_64": 41, "aarch64": 198}
_AF_NETLINK, _NETLINK_NETFILTER = 16, 12
_NEW_MOUNT_CALLS = (428, 429, 442)
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_KILL, _EPERM, _ENOSYS, _EAFNOSUPPORT, _ALLOW = 0x8000_0000, 0x5_0001, 0x5_0026, 0x5_0061, 0x7FFF_0000


def contents(plan: Plan, engine: Engine, agents_image: str | None, cleanup: ExitStack) -> spec.Contents:
    policy = plan.policy
    if plan.image is None:
        raise UnsupportedError(
            f"image: the engine at {engine.url} does not have this machine's programs. Give an image that "
            "has Python, such as image='python:3.13-slim'."
        )
    _check(policy)
    setup = _filters(policy, images.architecture(engine))
    image = images.obtain(engine, plan.image, cleanup)
    if trusted := agent_image.trusted_python(engine, agents_image, cleanup):
        python = agent_image.holding(engine, trusted, image)
    else:
        caller.warn(_IMAGE_RUNS_FIRST, WeakerIsolationWarning)
        python = agent_image.Python.on_path_of(image)
    devices = (
        attrs.evolve(part, source=part.path) if isinstance(part, Bind) else part for part in device_parts()
    )
    layout = sized(Layout.of([*plan.layout.entries, *plan.layout.mounts, *devices]), policy.limits)
    targets = [mount.target for mount in policy.mounts]
    is_own = policy.workdir not in targets
    from_image: ImageOrders = {
        "tree": agent_image.TREE if trusted else "",
        "volumes": image.volumes,
        "workdir": policy.workdir if is_own and Scratch(policy.workdir) in layout.mounts else None,
        "placed": [policy.workdir, *targets],
        "fresh": [mount.path for mount in layout.mounts if isinstance(mount, Scratch)],
    }
    return spec.Contents(
        plan=plan.with_image_environment(image.env),
        image=python.image,
        python=python.command[0],
        python_arguments=python.command[1:],
        environment=python.environment,
        user=(0, 0) if policy.allow_root else (SANDBOX_ID, SANDBOX_ID),
        orders={**spec.orders(plan, layout, swapped=(0, 0)), "image": from_image},
        setup=setup,
        not_covered={} if trusted else {"hostile_image": _IMAGE_RUNS_FIRST},
    )


def _check(policy: Policy) -> None:
    if policy.as_built:
        raise UnsupportedError("as_built: it takes an engine on this machine. Use one, or allow_root=True.")
    if policy.devices:
        raise UnsupportedError("devices: a remote engine does not have this machine's devices.")
    if policy.gpus:
        raise UnsupportedError("gpus: a remote engine does not have this machine's GPUs. Use a local one.")
    for mount in policy.mounts:
        if mount.mode != "copy" or mount.readonly:
            raise UnsupportedError(
                f"mounts: a remote engine does not have {mount.source}. Use mode='copy', without `readonly`, "
                "and fetch results with files.download()."
            )


def _filters(policy: Policy, architecture: str) -> BackendSetup:
    try:
        strict = compile_filter("strict", arch=architecture) if policy.syscalls == "strict" else None
    except BackendUnavailableError as error:
        raise UnsupportedError(
            f"syscalls: 'strict' takes a Linux caller with libseccomp. {error.cause}"
        ) from None
    return {"seccomp": closing_filter(architecture), "workload_seccomp": strict}


def closing_filter(architecture: str) -> bytes:
    """Shuts `spec.SETUP_CALLS` and netfilter. With the engine's profile that makes our allow-list."""
    token, old_calls = _ARCHITECTURES[architecture]
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, token), (_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, 0)]
    for calls, action in (old_calls, _EPERM), (_NEW_MOUNT_CALLS, _ENOSYS):
        for call in calls:
            program += (_JUMP_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, action)
    program += (
        (_JUMP_IF_EQUAL, 0, 5, _SOCKET[architecture]),
        (_LOAD, 0, 0, 16),  # the first argument
        (_JUMP_IF_EQUAL, 0, 3, _AF_NETLINK),
        (_LOAD, 0, 0, 32),  # the third
        (_JUMP_IF_EQUAL, 0, 1, _NETLINK_NETFILTER),
        (_RETURN, 0, 0, _EAFNOSUPPORT),
    )
    return b"".join(struct.pack("<HBBI", *step) for step in [*program, (_RETURN, 0, 0, _ALLOW)])


def trust_cgroup(guest: Guest, limits: Limits, report: ContainerReport) -> None:
    """No watchdog can reach the container, so its cgroup has to hold, as the first process saw it."""
    quota = limits.cpus and limits.cpus * spec.CPU_PERIOD
    for name, found, asked in (
        ("memory", report["memory"], limits.memory),
        ("cpus", report["cpu_quota"], quota),
    ):
        if asked and not spec.is_as_asked(found, asked):
            raise UnsupportedError(
                f"limits.{name}: the engine dropped this limit, and its container cannot be watched from "
                f"here. Give the engine that cgroup controller, or set Limits({name}=None)."
            )
    guest.mechanisms = {**guest.mechanisms, "memory": "engine's cgroup", "cpus": "engine's cgroup"}


def no_python(*, is_agents_image: bool) -> PolicyError:
    if is_agents_image:
        return PolicyError("Container(agent_image=...): it has no python3 on its PATH. Name one that does.")
    return PolicyError(
        "image: there is no python3 on its PATH, and the caller's cannot run on the engine. Name an image "
        "that has one for the guest agent, as in Container(agent_image='python:3.13-slim')."
    )
