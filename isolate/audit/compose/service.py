"""The settings of one service, put to the checks."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping

import attrs

from ...formats import reading, variables
from ...formats.compose.keys import SERVICE_KEYS
from ...formats.compose.merging import long_form
from ...formats.compose.nodes import Node, is_remote
from ...formats.place import Place, UnreadableError
from .. import dockerfile
from ..checks import Checks, is_root
from .mounts import host_sources

_NAMESPACES = {
    "pid": "PID",
    "network_mode": "network",
    "ipc": "IPC",
    "userns_mode": "user",
    "uts": "UTS",
    "cgroup": "cgroup",
}
# Each with its keys in the service, its key under deploy.resources.limits, and an example.
_LIMITS = (
    ("memory", ("mem_limit",), "memory", "512m"),
    ("CPU", ("cpus", "cpu_quota"), "cpus", "1"),
    ("process", ("pids_limit",), "pids", "256"),
)
_AMOUNT = re.compile(r"([+-]?(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?) ?[kmgtp]?i?b?", re.IGNORECASE)
_SET_USER = '`user: "10001"`'


@attrs.frozen
class Service:
    checks: Checks
    project: Node
    node: Node
    build_args: Mapping[str, str]

    def check(self) -> None:
        self._check_keys()
        if provider := self.node["provider"]:
            message = "A provider is a program that runs on the host, in no container."
            self.checks.undetermined(provider.place, message, "Make sure that you trust it, or remove it.")
            return
        self._check_user(self._check_build())
        self._check_privileges()
        self._check_mounts(self.node, set())
        self._check_namespaces()
        options = self._entries(self.node["security_opt"])
        self.checks.security_options(options, "`security_opt`", self._read_profile)
        self._check_limits()

    def _known(self, place: Place, text: str) -> bool:
        if names := ", ".join(variables.missing(text)):
            message = f"This setting depends on {names}, whose value is not known."
            self.checks.undetermined(place, message, "Give the value with --env or --env-file.")
        return not names

    def _text(self, node: Node) -> str | None:
        """`None` if it is not known, which is then a finding."""
        return text if self._known(node.place, text := node.text()) else None

    def _entries(self, node: Node) -> Iterator[tuple[Place, str]]:
        return ((item.place, text) for item in node.sequence() if (text := self._text(item)))

    def _flag(self, node: Node) -> bool:
        text = (self._text(node) or "false").lower()
        if text not in ("true", "yes", "y", "on", "false", "no", "n", "off"):
            raise UnreadableError(node.place, f"Write true or false, not {text!r}.")
        return text in ("true", "yes", "y", "on")

    def _check_keys(self) -> None:
        for key, node in self.node.mapping().items():
            if key not in SERVICE_KEYS and not key.startswith("x-"):
                near = difflib.get_close_matches(key.lower(), SERVICE_KEYS, n=1)
                fix = f"Did you mean `{near[0]}`?" if near else "Check what it grants, or remove it."
                self.checks.undetermined(node.place, f"The audit does not know the key {key!r}.", fix)

    def _check_build(self) -> dockerfile.Stage | UnreadableError | None:
        """The stage that becomes the image, or why the Dockerfile cannot be had."""
        if not (build := long_form("build", self.node["build"])):
            return None
        if self._flag(build["privileged"]):
            self.checks.privileged(build["privileged"].place, "`privileged` from the build")
        network = build["network"]
        self.checks.namespace(network.place, "network", self._text(network) or "", "Remove `network: host`.")
        args = {}
        for name, node in long_form("args", build["args"]).mapping().items():
            if (value := node.text() if node else node.scope.variables.get(name)) is not None:
                args[name] = value
        args |= self.build_args
        if (target := self._text(build["target"])) is None:
            return UnreadableError(build["target"].place, "The stage is not known.")
        if inline := build["dockerfile_inline"]:
            return dockerfile.build(self.checks, inline.text(), lambda n: _line_of(inline, n), args, target)
        try:
            path = _dockerfile_of(build)
            text = reading.read(path, build.place)
        except UnreadableError as error:
            return error
        return dockerfile.build(self.checks, text, lambda line: Place(path, line), args, target)

    def _check_user(self, built: dockerfile.Stage | UnreadableError | None) -> None:
        node = self.node["user"]
        if isinstance(built, UnreadableError):
            fix = "Audit the Dockerfile on its own, or put it in its place."
            self.checks.undetermined(self.node["build"].place, f"The Dockerfile was not read: {built}", fix)
        if user := node.text():
            if self._known(node.place, user.partition(":")[0]) and is_root(user):
                self.checks.root(node.place, f"The user is {user!r}, so the code runs as root.", _SET_USER)
        elif isinstance(built, dockerfile.Stage):
            dockerfile.check_user(self.checks, built)
        else:
            message = "No user is set, so the code runs as root, unless the image sets another user."
            self.checks.root(self.node.place, message, _SET_USER)

    def _check_privileges(self) -> None:
        hooks = [
            hook for key in ("pre_start", "post_start", "pre_stop") for hook in self.node[key].sequence()
        ]
        for node in self.node, *hooks:
            if self._flag(node["privileged"]):
                self.checks.privileged(node["privileged"].place, "`privileged`")
        for hook in hooks:
            if (user := self._text(hook["user"])) and is_root(user):
                self.checks.root(hook["user"].place, "This hook runs as root.", _SET_USER)
        dropped = [item.text() for item in self.node["cap_drop"].sequence()]
        self.checks.capabilities(self._entries(self.node["cap_add"]), dropped, "`cap_add`")

    def _check_mounts(self, service: Node, seen: set[str]) -> None:
        if self._flag(service["use_api_socket"]):
            place = service["use_api_socket"].place
            self.checks.engine_socket(place, "`use_api_socket` mounts the engine's socket.")
        for place, source in host_sources(self.project, service):
            if not self.checks.mount(place, source):
                self._known(place, source)
        for place, text in self._entries(service["volumes_from"]):
            name = text.removeprefix("service:").partition(":")[0]
            if text.startswith("container:") or not (other := self.project["services"][name]):
                message = f"The mounts of {text} are taken over, and it is not in this project."
                self.checks.undetermined(place, message, "Audit it too, or list the volumes here.")
            elif name not in seen:
                seen.add(name)
                self._check_mounts(other, seen)

    def _check_namespaces(self) -> None:
        for key, kind in _NAMESPACES.items():
            node, seen = self.node[key], set()
            while (mode := self._text(node) or "").startswith("service:") and mode not in seen:
                seen.add(mode)
                node = self.project["services"][mode.removeprefix("service:")][key]
            self.checks.namespace(node.place, kind, mode, f"Remove `{key}: host`.")
        for name, entry in long_form("networks", self.node["networks"]).mapping().items():
            network = self.project["networks"][name]
            external = network["external"]
            given = external["name"] if isinstance(external.value, dict) else network["name"]
            if external and (given.text() or name) == "host":
                self.checks.namespace(
                    entry.place, "network", "host", f"Take the service off the network {name}."
                )

    def _read_profile(self, place: Place, path: str) -> str | None:
        if path.lstrip().startswith("{"):
            return path
        try:
            return reading.read(os.path.join(self.project.scope.directory, path), place)
        except UnreadableError as error:
            message = f"The seccomp profile was not read: {error}"
            self.checks.undetermined(place, message, "Put it in its place, or use the default profile.")
            return None

    def _check_limits(self) -> None:
        limits = self.node["deploy"]["resources"]["limits"]
        for kind, keys, deploy_key, example in _LIMITS:
            nodes = [node for node in (*(self.node[key] for key in keys), limits[deploy_key]) if node]
            if not any(map(self._limits, nodes)) and not (kind == "CPU" and self._text(self.node["cpuset"])):
                place = nodes[0].place if nodes else self.node.place
                self.checks.no_limit(place, kind, f"Set `{keys[0]}: {example}`.")

    def _limits(self, node: Node) -> bool:
        if (text := self._text(node)) is None:
            return True  # It is a finding already.
        if not (amount := _AMOUNT.fullmatch(text.strip() or "0")):
            raise UnreadableError(node.place, f"Write a number, or a size such as 512m, not {text!r}.")
        return float(amount[1].replace("_", "")) > 0


def _dockerfile_of(build: Node) -> str:
    context = build["context"] or build.holding(".")
    if is_remote(context.text()):
        raise UnreadableError(context.place, "A remote context is not fetched.")
    if named := build["dockerfile"]:
        return attrs.evolve(named, scope=attrs.evolve(named.scope, directory=context.path())).path()
    names = "Dockerfile", "dockerfile", "Containerfile"
    return reading.first_in(context.path(), names) or os.path.join(context.path(), names[0])


def _line_of(block: Node, line: int | None) -> Place:
    return Place(block.place.file, block.first_line + line - 1) if block.first_line and line else block.place
