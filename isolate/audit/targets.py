"""Telling what a target is, and handing it to its reader."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence

import attrs

from ..formats import reading
from ..formats.compose.keys import FILE_NAMES as _COMPOSE_NAMES
from ..formats.place import UnreadableError
from .report import Kind, Report

_PARSERS = ("yaml", "dotenv")
_DOCKERFILE_NAMES = ("Dockerfile", "Containerfile", "dockerfile")
_YAML_NAME = re.compile(r"\.(ya?ml|json)$", re.IGNORECASE)
_DOCKERFILE_NAME = re.compile(r"(^|\.)(docker|container)file(\.|$)", re.IGNORECASE)
_COMPOSE_KEY = re.compile(r"""^["']?(services|include)["']? *:""", re.MULTILINE)
_MANIFEST_SIGN = re.compile(r"""(^[ \t-]*|[{,] *)["']?apiVersion["']? *:|^\{\{""", re.MULTILINE)


@attrs.frozen
class Options:
    kind: Kind | None = None
    env: Mapping[str, str] = attrs.Factory(dict)
    env_files: Sequence[str] = ()
    build_args: Mapping[str, str] = attrs.Factory(dict)
    stage: str | None = None

    def refuse_others(self, target: str, kind: Kind) -> None:
        for flag, value, kinds in (
            ("--env", self.env, ["compose"]),
            ("--env-file", self.env_files, ["compose"]),
            ("--build-arg", self.build_args, ["compose", "dockerfile"]),
            ("--stage", self.stage, ["dockerfile"]),
        ):
            if value and kind not in kinds:
                raise UnreadableError(target, f"{flag} does not apply to a {kind} target. Leave it out.")


def audit(targets: Sequence[str], options: Options) -> Report:
    """Several targets are manifests, or Compose files each of which overrides those before it."""
    first = targets[0]
    if options.kind != "container" and (options.kind or targets[1:] or not _may_be_container(first)):
        try:
            return _audit_files(targets, options)
        except RecursionError:
            raise UnreadableError(first, "It is nested too deeply.") from None
    if targets[1:]:
        raise UnreadableError(targets[1], "Audit one container at a time.")
    if not re.fullmatch(r"\w[\w.-]*", first):
        raise UnreadableError(first, "This is not the name or id of a container.")
    options.refuse_others(first, "container")
    from . import container

    return container.audit(first)


def _may_be_container(target: str) -> bool:
    named_like_file = _YAML_NAME.search(target) or _DOCKERFILE_NAME.search(target)
    return bool(re.fullmatch(r"\w[\w.-]*", target)) and not named_like_file and not os.path.lexists(target)


def _audit_files(targets: Sequence[str], options: Options) -> Report:
    if not all(map(importlib.util.find_spec, _PARSERS)):
        remedy = "Install the extra: pip install 'isolate-sandbox[audit]'."
        raise UnreadableError(targets[0], f"The parsers for Dockerfiles and Compose are missing. {remedy}")
    from . import compose, dockerfile, kubernetes

    discovered = len(targets) == 1 and os.path.isdir(targets[0])
    files = _files_in(targets[0], options.kind) if discovered else [_read(target) for target in targets]
    kinds = [options.kind or _kind_of(*file) for file in files]
    options.refuse_others(files[0][0], kinds[0])
    if set(kinds) == {"kubernetes"}:
        return kubernetes.audit(files)
    if "kubernetes" in kinds:
        name = next(name for (name, _), kind in zip(files, kinds, strict=True) if kind != "kubernetes")
        raise UnreadableError(name, "Unlike the others, this is not a manifest. Audit it on its own.")
    if "dockerfile" not in kinds:
        return compose.audit(files, options.env, options.env_files, options.build_args, discovered=discovered)
    if files[1:]:
        name = files[kinds.index("dockerfile")][0]
        raise UnreadableError(name, "Only Compose files can be merged. Audit a Dockerfile on its own.")
    return dockerfile.audit(*files[0], options.build_args, options.stage)


def _read(target: str) -> tuple[str, str]:
    if target == "-":
        return "<stdin>", reading.read_stream(sys.stdin.buffer, "<stdin>")
    return target, reading.read(target)


def _files_in(directory: str, kind: Kind | None) -> list[tuple[str, str]]:
    from . import kubernetes

    names = (
        *(_COMPOSE_NAMES if kind in (None, "compose") else ()),
        *(_DOCKERFILE_NAMES if kind in (None, "dockerfile") else ()),
    )
    if path := reading.first_in(directory, names):
        return [(path, reading.read(path, named_at=directory))]
    if kind in (None, "kubernetes"):
        files = [(path, reading.read(path, named_at=directory)) for path in kubernetes.files_in(directory)]
        if any(kind or _kind_of(*file) == "kubernetes" for file in files):
            return files
        names += ("a Kubernetes manifest",)
    remedy = "Name the file, or use `--as container` for a container of this name."
    raise UnreadableError(directory, f"It has none of {', '.join(names)}. {remedy}")


def _kind_of(name: str, text: str) -> Kind:
    text = text.replace("\r", "\n")
    is_compose = os.path.basename(name) in _COMPOSE_NAMES or _COMPOSE_KEY.search(text)
    of_yaml: Kind = "kubernetes" if not is_compose and _MANIFEST_SIGN.search(text) else "compose"
    if _YAML_NAME.search(name):
        return of_yaml
    opening = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), "")
    if _DOCKERFILE_NAME.search(os.path.basename(name)) or re.match(r"(?i)(from|arg)\s", opening):
        return "dockerfile"
    return of_yaml
