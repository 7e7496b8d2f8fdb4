"""A Harbor task's environment as a stack, put together in the order of Harbor's Docker provider."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harbor.environments.definition import DOCKERFILE_NAME
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ServiceVolumeConfig

from .. import Limits, Mount, Policy, PolicyError

logger = logging.getLogger("isolate.harbor")

# Docker limits neither, and a sandbox's defaults are too small for a task that compiles or installs.
_STORAGE_MB, _PROCESSES = 10240, 4096
# A shorter one, such as a local model's "test", could be part of any word.
_SHORTEST_EMBEDDED_SECRET = 8


def main_service(
    directory: Path,
    image: str | None,
    limits: Limits,
    *,
    cpus: float | None,
    memory_mb: int | None,
    storage_mb: int | None,
) -> dict[str, Any]:
    """What the task's own Compose file is merged over. So a task's `image` is as untrusted as that file."""
    usual = Limits()
    storage_mb = storage_mb or (_STORAGE_MB if limits.disk == usual.disk else None)
    service = {
        "image": image and image.replace("$", "$$"),
        "build": {"context": "."} if not image and (directory / DOCKERFILE_NAME).exists() else None,
        "command": ["sh", "-c", "sleep infinity"],
        "cpus": cpus,
        "mem_limit": memory_mb and f"{memory_mb}M",
        "storage_opt": storage_mb and {"size": f"{storage_mb}M"},
        "pids_limit": _PROCESSES if limits.processes == usual.processes else None,
    }
    return {key: value for key, value in service.items() if value}


def reachable(network: NetworkPolicy) -> list[str] | None:
    """Harbor's entries stand for every port."""
    if network.network_mode == NetworkMode.PUBLIC:
        return None
    return [f"[{host}]:*" if ":" in host else f"{host}:*" for host in network.allowed_hosts]


def gpus(policy: Policy, count: int) -> list[int]:
    granted = range(count) if policy.gpus == "all" else policy.gpus
    if len(granted) < count:
        raise PolicyError(
            f"gpus: the task needs {count}, and the policy grants {len(granted)}. If you trust the task with "
            'the driver, set gpus = "all" in a policy file, and name that in --ek policy=FILE.'
        )
    return list(granted[:count])


def mounts(volumes: Iterable[ServiceVolumeConfig]) -> list[Mount]:
    """These come from the caller's `--mounts`, and never from the task."""
    found = []
    for volume in volumes:
        if volume["type"] != "bind":
            raise PolicyError(f"mounts: {volume['target']} is of the type {volume['type']}. Use a bind.")
        found.append(Mount(volume["source"], volume["target"], "ro" if volume.get("read_only") else "rw"))
    return found


def without_secrets(env: Mapping[str, str] | None, policy: Policy) -> dict[str, str]:
    """Harbor hands an AI agent its real key, and a task can ask for that under any name."""
    names = {secret.name for secret in policy.secrets}
    return {name: masked(value, policy) for name, value in (env or {}).items() if name not in names}


def masked(text: str, policy: Policy) -> str:
    """Harbor also puts a key inside other text, such as JSON, or a task's header "Bearer ${KEY}"."""
    placeholders = {secret.value.reveal(): secret.placeholder for secret in policy.secrets}
    if text in placeholders:
        return placeholders[text]
    for key in sorted(placeholders, key=len, reverse=True):  # one may hold another
        if len(key) >= _SHORTEST_EMBEDDED_SECRET:
            text = text.replace(key, placeholders[key])
    return text


def check_no_link_out(path: Path, readable: Iterable[Path]) -> None:
    """Harbor checks a task's tests and solution, but its `environment` could be a link to any folder."""
    real = path.resolve()
    # At a loop of links, or a very long path, it stops short and says nothing.
    if real.resolve() != real or (path.exists() and not (real.exists() and real.samefile(path))):
        raise PolicyError(f"{path} has a link that cannot be followed to its end. Remove that.")
    if any(real.is_relative_to(folder.expanduser().resolve()) for folder in readable):
        return
    # Not just the nearest, since a task can put a further task.toml anywhere in itself.
    for task in (folder for folder in path.parents if (folder / "task.toml").is_file()):
        if not real.is_relative_to(task.resolve()):
            raise PolicyError(
                f"{path} leads out of the task, to {real}. If the task may read that, name its folder in "
                "--ek 'readable=[\"FOLDER\"]'."
            )


@functools.cache
def tell_of_network() -> None:
    logger.warning(
        "Docker would give a task's builds or services the internet, or the hosts that it lists, and isolate "
        'does not. To allow it, set network.allow = ["*:*"], or a list of hosts, in a policy file, and name '
        "that in --ek policy=FILE."
    )
