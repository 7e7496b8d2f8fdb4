"""One service as the file describes it, within what the caller grants it."""

from __future__ import annotations

import itertools
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from .. import backends
from ..formats.compose.merging import long_form
from ..formats.compose.nodes import Node
from ..formats.compose.project import env_entries
from ..plan.service import ServiceSetup
from ..policy import Mount, Policy, Secret
from ..policy.policy import has_default_workdir
from ..policy.rules import Rule
from . import health, images, keys, networks, resources, values
from .command import Command
from .mounts import Mounts, Volume
from .networks import Attachment

STARTED, HEALTHY, COMPLETED = "service_started", "service_healthy", "service_completed_successfully"


@attrs.frozen
class Grant:
    """The caller's settings for one service. An `image` takes the place of the file's, and of its build."""

    backend: str | backends.Backend | None
    policy: Policy
    image: str | None
    write_project: bool
    reachable: tuple[Rule, ...] | None

    @property
    def running_policy(self) -> Policy:
        """`policy` is for the builds."""
        if self.reachable is None:
            return self.policy
        network = self.policy.network
        secrets = [
            Secret(secret.name, secret.value, hosts)
            for secret in self.policy.secrets
            if (hosts := _shared(secret.hosts, self.reachable))
        ]
        narrower = attrs.evolve(network, allow=_shared(network.allow, self.reachable))
        return attrs.evolve(self.policy, network=narrower, secrets=secrets)

    @property
    def lacks_hosts(self) -> bool:
        allow = self.policy.network.allow
        return not (allow if self.reachable is None else all(_shared(allow, [r]) for r in self.reachable))


def _shared(entries: Iterable[str], rules: Iterable[Rule]) -> list[str]:
    pairs = itertools.product((Rule.parse("network.allow", entry) for entry in entries), rules)
    return [str(both) for own, other in pairs if (both := own.shared_with(other))]


@attrs.frozen
class Dependency:
    name: str
    condition: str
    is_required: bool
    node: Node


@attrs.frozen(kw_only=True)
class Service:
    """`policy` and `setup` still lack the file's `mounts`, which need the image."""

    name: str
    node: Node
    grant: Grant
    backend: backends.Backend
    policy: Policy
    setup: ServiceSetup
    source: images.Pull | images.Build
    command: Command
    health: Mapping[str, Any]
    mounts: tuple[Mount | Volume, ...]
    files: Mapping[str, str]
    peers: Mapping[str, str]
    has_way_out: bool
    dependencies: tuple[Dependency, ...]

    @classmethod
    def of(cls, name: str, project: Node, grant: Grant, attachments: Mapping[str, Attachment]) -> Service:
        node, attachment = project["services"][name], attachments[name]
        mounts = Mounts(project, grant.policy.mounts, grant.write_project)
        mounts.read(node)
        peers = networks.peers_of(name, attachments)
        policy, backend = _policy(node, grant.running_policy, attachment), backends.resolve(grant.backend)
        runtime = values.choice(node["runtime"], "runtime", ("runc", "crun", "runsc", "nvidia"))
        if runtime == "nvidia":
            keys.check_gpus(node["runtime"], "runtime", policy)
        elif runtime == "runsc":
            backend = backends.with_own_kernel(backend)
            policy = attrs.evolve(policy, require=policy.require | {"own_kernel"})
        setup = ServiceSetup(
            hostname=attachment.hostname,
            names=attachment.own_names,
            peers=tuple(peers),
            hosts=tuple(networks.extra_hosts(node, attachment, policy.network)),
            user=node["user"].text(),
            emptied=tuple(mounts.emptied),
        )
        return cls(
            name=name,
            node=node,
            grant=grant,
            backend=backend,
            policy=policy,
            setup=setup,
            source=images.Pull(grant.image) if grant.image else images.source_of(node, project, policy),
            command=Command.of(node),
            health=health.in_file(node["healthcheck"]),
            mounts=tuple(mounts.by_target.values()),
            files=mounts.files,
            peers=peers,
            has_way_out=attachment.has_way_out,
            dependencies=tuple(each for each in dependencies(node) if each.name in attachments),
        )

    @property
    def lacks_network(self) -> bool:
        builds = isinstance(self.source, images.Build) and not self.source.is_offline
        return (builds and not self.grant.policy.network.allow) or (
            self.has_way_out and self.grant.lacks_hosts
        )


def dependencies(service: Node) -> Iterator[Dependency]:
    for name, node in long_form("depends_on", service["depends_on"]).mapping().items():
        values.check_keys(node, "depends_on", ("condition", "required", "restart"))
        conditions = STARTED, HEALTHY, COMPLETED
        condition = values.choice(node["condition"], "depends_on.condition", conditions, STARTED)
        yield Dependency(
            name, condition, values.flag(node["required"], "depends_on.required", default=True), node
        )
    for link in service["links"].sequence():
        yield Dependency(link.text().partition(":")[0], STARTED, True, link)


def _policy(service: Node, granted: Policy, attachment: Attachment) -> Policy:
    policy = attrs.evolve(granted, limits=resources.limits_of(service, granted))
    if not attachment.has_way_out:
        policy = attrs.evolve(policy, network=None, secrets=())
    if (workdir := service["working_dir"].text()) and has_default_workdir(policy):
        with values.blaming(service["working_dir"], "working_dir"):
            policy = attrs.evolve(policy, workdir=workdir)
    env = {"HOSTNAME": attachment.hostname, **_from_files(service), **values.pairs(service["environment"])}
    hidden = {secret.name for secret in policy.secrets}
    kept = {name: text for name, text in env.items() if text is not None and name not in hidden}
    with values.blaming(service["environment"], "environment"):
        return attrs.evolve(policy, env={**kept, **policy.env})


def _from_files(service: Node) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in service["env_file"].one_or_more():
        entry = entry.holding({"path": entry}) if isinstance(entry.value, str) else entry
        values.check_keys(entry, "env_file", ("path", "required", "format"))
        path = entry["path"].path()
        if not values.flag(entry["required"], "env_file.required", default=True) and not os.path.exists(path):
            continue
        path, text = entry["path"].file()
        if values.choice(entry["format"], "env_file.format", ("raw",)):
            lines = (line.lstrip().partition("=") for line in text.split("\n"))
            found |= {name: value for name, equals, value in lines if equals and not name.startswith("#")}
            continue
        known = ChainMap(dict(entry.scope.variables), found)
        for name, value in env_entries(path, text, attrs.evolve(entry.scope, variables=known)):
            if (value := known.get(name) if value is None else value) is not None:
                found[name] = value
    return found
