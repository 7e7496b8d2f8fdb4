"""A service's limits. The file's take the place of the defaults, and never pass one that the caller set."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from ..builder.options import default_limits
from ..formats.compose.nodes import Node
from ..policy import Limits, Policy
from ..policy.limits import is_default
from . import keys, values

_CPU_PERIOD = 100_000


def limits_of(service: Node, policy: Policy) -> Limits:
    _check_deploy(service["deploy"], policy)
    values.check_keys(service["storage_opt"], "storage_opt", ("size",))
    limits = policy.limits
    for name, amount, node, key in _asked(service):
        if amount <= 0:  # which asks for no limit, and a file cannot lift one
            if node.text():
                values.note(node, key, f"A file cannot lift a limit. To do so, pass Limits({name}=None).")
            continue
        present = getattr(limits, name)
        if present is None or is_default(present) or amount <= present:
            with values.blaming(node, key):
                limits = attrs.evolve(limits, **{name: amount})  # type: ignore[arg-type]
        elif present == getattr(policy.limits, name):
            values.note(node, key, f"This is more than limits.{name}, which holds instead.")
    # /dev/shm is among the sandbox's own files.
    if (shared := values.size(service["shm_size"], "shm_size")) > limits.disk:
        if is_default(policy.limits.disk):
            with values.blaming(service["shm_size"], "shm_size"):
                return attrs.evolve(limits, disk=shared)
        values.note(service["shm_size"], "shm_size", "This is more than limits.disk, which holds instead.")
    return limits


def for_builds(granted: Limits) -> Limits:
    """The limits that the caller set hold for the file's builds too. `timeout` and its like are for calls."""
    names = "memory", "cpus", "processes", "disk"
    chosen = {name: limit for name in names if not is_default(limit := getattr(granted, name))}
    return attrs.evolve(default_limits(), **chosen)


def _asked(service: Node) -> Iterator[tuple[str, float, Node, str]]:
    deployed = service["deploy"]["resources"]["limits"]
    for parent, prefix, (memory, cpus, pids) in (
        (service, "", ("mem_limit", "cpus", "pids_limit")),
        (deployed, "deploy.resources.limits.", ("memory", "cpus", "pids")),
    ):
        yield "memory", values.size(parent[memory], prefix + memory), parent[memory], prefix + memory
        yield "cpus", values.number(parent[cpus], prefix + cpus), parent[cpus], prefix + cpus
        yield "processes", int(values.number(parent[pids], prefix + pids)), parent[pids], prefix + pids
    size = service["storage_opt"]["size"]
    yield "disk", values.size(size, "storage_opt.size"), size, "storage_opt.size"
    period = values.number(service["cpu_period"], "cpu_period") or _CPU_PERIOD
    yield "cpus", values.number(service["cpu_quota"], "cpu_quota") / period, service["cpu_quota"], "cpu_quota"


def _check_deploy(deploy: Node, policy: Policy) -> None:
    resources = deploy["resources"]
    values.check_keys(deploy, "deploy", ("resources", "replicas", "labels"))
    values.choice(deploy["replicas"], "deploy.replicas", ("1",))
    values.check_keys(resources, "deploy.resources", ("limits", "reservations"))
    values.check_keys(resources["limits"], "deploy.resources.limits", ("memory", "cpus", "pids"))
    key = "deploy.resources.reservations"
    values.check_keys(resources["reservations"], key, ("memory", "cpus", "devices"))
    for device in resources["reservations"]["devices"].sequence():
        if "gpu" not in map(Node.text, device["capabilities"].one_or_more()):
            values.refuse(device, f"{key}.devices", "Only a GPU can be reserved. Name others in `devices`.")
        keys.check_gpus(device, f"{key}.devices", policy)
