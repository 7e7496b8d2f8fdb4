"""An Inspect task's Dockerfile, Compose file or `ComposeConfig`, read as Inspect's Docker provider does."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, is_dockerfile

from .. import AsyncCompose, PolicyError

logger = logging.getLogger("isolate.inspect")

FILE_NAMES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
POLICY_VARIABLE = "ISOLATE_INSPECT_POLICY"


def is_stack(path: str) -> bool:
    return is_dockerfile(path) or path.lower().endswith((".yaml", ".yml"))


def stack_in(directory: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(directory, name) for name in FILE_NAMES)), None)


def stack_of(source: str | ComposeConfig, metadata: Mapping[str, object], **settings: Any) -> AsyncCompose:
    """Not started yet."""
    settings |= {"variables": _variables(metadata), "on_progress": logger.info}
    project: str | dict[str, Any]
    if isinstance(source, ComposeConfig):
        project = source.model_dump(mode="json", by_alias=True, exclude_none=True)
        settings["readable"] = [path for service in project["services"].values() for path in _named(service)]
    elif is_dockerfile(source):
        build = {"context": ".", "dockerfile": os.path.basename(source).replace("$", "$$")}
        project = {
            "services": {"default": {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}}
        }
        settings["directory"] = os.path.dirname(os.path.abspath(source))
    else:
        project, settings["readable"] = source, _packages_around(source)
    stack = AsyncCompose(project, **settings)
    docker = stack.extensions().get("x-inspect_docker_sandbox")
    if not (isinstance(docker, dict) and _is_true(docker.get("unsafe_allow_writable_host_mounts"))):
        stack = AsyncCompose(project, write_project=False, **settings)
    if stack.lacks_network:
        _tell_of_network()
    return stack


def default_first(stack: AsyncCompose) -> list[str]:
    """The services' names. Inspect takes the first for `sandbox()`."""
    marked = [name for name in stack if _is_true(stack.extensions(name).get("x-default"))]
    if not marked and "default" not in list(stack):
        raise PolicyError("sandbox: name one of the services `default`, or give it `x-default: true`.")
    return list(dict.fromkeys([marked[-1] if marked else "default", *stack]))


@functools.cache
def _tell_of_network() -> None:
    logger.warning(
        "Docker would give this task's builds or services the internet, and isolate does not. To allow it, "
        'set network.allow = ["*:*"], or a list of hosts, in a policy file. Unless the task has one of its '
        "own, name that in %s.",
        POLICY_VARIABLE,
    )


def _is_true(text: object) -> bool:
    return str(text).lower() in ("true", "yes", "on")


def _variables(metadata: Mapping[str, object]) -> dict[str, str]:
    named = {f"SAMPLE_METADATA_{str(key).replace(' ', '_').upper()}": str(v) for key, v in metadata.items()}
    return {name: text for name, text in named.items() if name.isidentifier() and "\0" not in text}


def _named(service: Mapping[str, Any]) -> list[str]:
    """The task's own code made a `ComposeConfig`, so it may build from wherever that says."""
    build = service.get("build", {})
    build = {"context": build} if isinstance(build, str) else build
    context, env_files = build.get("context", "."), service.get("env_file", [])
    dockerfile = os.path.join(context, build.get("dockerfile", "Dockerfile"))
    return [context, dockerfile, *([env_files] if isinstance(env_files, str) else env_files)]


def _packages_around(file: str) -> list[Path]:
    """The files of one evaluation share servers and build contexts, across the package that ships them."""
    folders = itertools.dropwhile(lambda folder: not _is_package(folder), Path(file).absolute().parents)
    return list(itertools.takewhile(_is_package, folders))


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()
