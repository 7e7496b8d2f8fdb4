"""Where a service's image comes from: a name, an archive in the project, or a build."""

from __future__ import annotations

import asyncio
import io
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from .. import images
from ..builder import build_async
from ..formats.compose.merging import long_form
from ..formats.compose.nodes import Node
from ..images.reference import is_path, name_or_id, parse
from ..images.store import Store, key_of
from ..policy import Policy
from ..session.drivers.in_loop import run_async
from ..session.drivers.steps import offload
from . import values
from .errors import check_unmoved
from .values import refuse

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_PULL_POLICIES = ("missing", "if_not_present", "build", "always", "never")
_BUILD_KEYS = (
    *("context", "dockerfile", "dockerfile_inline", "args", "target", "labels", "network", "no_cache"),
    *("additional_contexts", "secrets", "platforms", "cache_from", "cache_to", "pull", "tags"),
)

# What was to be fetched or built afresh, which holds for the first stack of this process to ask.
_afresh: dict[tuple[int, str], asyncio.Task[Any]] = {}


@attrs.frozen
class Pull:
    reference: str
    policy: str = "missing"

    async def obtain(self, options: Mapping[str, Any]) -> str:
        if self.policy == "always" or (self.policy == "never" and not self._is_cached()):
            await _once(self, lambda: run_async(offload(self._pull)))
        return self.reference

    def _is_cached(self) -> bool:
        return is_path(self.reference) or bool(Store().recall(key_of(str(parse(self.reference)))))

    def _pull(self) -> None:
        with ExitStack() as cleanup:
            images.pull(self.reference, cleanup, "engine" if self.policy == "never" else None)


@attrs.frozen
class Build:
    """`arguments` are for `build`. `name` is what the file's other services may call the result."""

    context: str
    inline: str
    arguments: Mapping[str, Any]
    is_cached: bool
    is_offline: bool
    name: str
    # Where each path of the host that it reads led, when that was checked.
    real_paths: Mapping[str | Path, Path]

    async def obtain(self, options: Mapping[str, Any]) -> str:
        def build(*, cache: bool) -> Any:
            for path, real in self.real_paths.items():
                check_unmoved(real, Path(os.path.realpath(path)))
            inline = {"dockerfile": io.StringIO(self.inline)} if self.inline else {}
            offline = {"network": None} if self.is_offline else {}
            return build_async(
                self.context, cache=cache, **{**options, **self.arguments, **inline, **offline}
            )

        if not self.is_cached:
            await _once(self, lambda: build(cache=False))
        reference: str = await build(cache=True)
        return reference


async def _once(source: Pull | Build, work: Callable[[], Any]) -> None:
    key = os.getpid(), repr(source)
    if not (task := _afresh.get(key)) or (task.done() and (task.cancelled() or task.exception())):
        task = _afresh[key] = asyncio.create_task(work())
    await asyncio.shield(task)


def source_of(service: Node, project: Node, policy: Policy) -> Pull | Build:
    _check_platform(service["platform"], "platform")
    pull_policy = values.choice(service["pull_policy"], "pull_policy", _PULL_POLICIES, "missing")
    if service["build"]:
        return _build(long_form("build", service["build"]), service["image"].text(), project)
    if not service["image"].text():
        refuse(service["image"], "image", "A service needs an `image` or a `build`. Is a variable not set?")
    return Pull(_reference(service["image"], "image", policy), pull_policy)


def _reference(node: Node, key: str, policy: Policy | None = None) -> str:
    reference = node.text()
    if name := name_or_id(reference):
        return str(
            name
        )  # with its tag, or a folder of that name in the caller's directory would be in the way
    if is_path(reference):
        real = Path(os.path.realpath(node.host_path()))
        is_granted = policy and any(mount.source == real for mount in policy.mounts)
        reference = os.path.realpath(real if is_granted else node.path())
    with values.blaming(node, key):
        parse(reference)
    return reference


def _check_platform(node: Node, key: str) -> None:
    machine = platform.machine()
    ours = _ARCHITECTURES.get(machine, machine)
    if (text := node.text()) and text.split("/")[:2] not in (["linux"], ["linux", ours], ["linux", machine]):
        refuse(node, key, f"This host runs linux/{ours}, and does not emulate {text}. Use a host that does.")


def _build(build: Node, name: str, project: Node) -> Build:
    values.check_keys(build, "build", _BUILD_KEYS)
    for entry in build["platforms"].sequence():
        _check_platform(entry, "build.platforms")
    for key in values.given(build).keys() & {"cache_from", "cache_to", "tags"}:
        values.note(build[key], f"build.{key}", "A stack's images stay in isolate's cache, without names.")
    if values.flag(build["pull"], "build.pull"):
        values.note(build["pull"], "build.pull", "A base image is refreshed only by `isolate images pull`.")
    folder = build["context"] or build.holding(".")
    if not os.path.isdir(context := os.path.realpath(folder.path())):
        refuse(folder, "build.context", f"{context} is not a directory.")
    arguments: dict[str, Any] = {"target": build["target"].text() or None}
    if not (inline := build["dockerfile_inline"].text()):
        file = build["dockerfile"] or build.holding("Dockerfile")
        file = attrs.evolve(file, scope=attrs.evolve(file.scope, directory=context))
        if not os.path.isfile(file.path()):
            refuse(file, "build.dockerfile", f"{file.path()} is not a file.")
        arguments["dockerfile"] = os.path.realpath(file.path())  # a link to it may leave the context
    for key in "args", "labels":
        arguments[key] = {name: text for name, text in values.pairs(build[key]).items() if text is not None}
    contexts = long_form("additional_contexts", build["additional_contexts"]).mapping()
    arguments["contexts"] = {key: _named_context(node) for key, node in contexts.items()}
    arguments["secrets"] = dict(_secret(entry, project["secrets"]) for entry in build["secrets"].sequence())
    network = values.choice(build["network"], "build.network", ("default", "none"))
    is_cached = not values.flag(build["no_cache"], "build.no_cache")
    named = (*arguments["contexts"].values(), *arguments["secrets"].values())
    paths = (
        context,
        arguments.get("dockerfile", context),
        *(each for each in named if isinstance(each, Path)),
    )
    real_paths = {path: Path(os.path.realpath(path)) for path in paths}
    return Build(context, inline, arguments, is_cached, network == "none", name, real_paths)


def _named_context(node: Node) -> str | Path:
    scheme, _, rest = node.text().partition("://")
    if scheme == "docker-image":
        return _reference(node.holding(rest), "build.additional_contexts")
    if not os.path.isdir(node.path()):
        refuse(
            node, "build.additional_contexts", f"{node.text()} is neither a directory nor docker-image://."
        )
    return Path(os.path.realpath(node.path()))


def _secret(entry: Node, secrets: Node) -> tuple[str, str | Path]:
    entry = entry.holding({"source": entry}) if isinstance(entry.value, str) else entry
    values.check_keys(entry, "build.secrets", ("source", "target"))
    name, definition = (entry["target"] or entry["source"]).text(), secrets[entry["source"].text()]
    if file := definition["file"]:
        return name, Path(os.path.realpath(file.path()))
    if not definition["environment"]:
        refuse(entry, "build.secrets", "Define it in the top-level `secrets`, by `file` or `environment`.")
    return name, values.variable(definition["environment"])
