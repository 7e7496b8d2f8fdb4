"""A Harbor task's environment as a stack, put together in the order of Harbor's Docker provider."""

from __future__ import annotations

import functools
import logging
import os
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
    """Harbor hands an AI agent its real key, which would take the place of the placeholder."""
    hidden = {secret.name for secret in policy.secrets}
    return {name: value for name, value in (env or {}).items() if name not in hidden}


def check_no_link_out(path: Path | str, directory: Path, readable: Iterable[Path]) -> None:
    """A task's `tests`, say, could be a link to the caller's keys. `directory` is one of the task's."""
    path, directory = Path(os.path.abspath(path)), Path(os.path.abspath(directory))
    task = next((each for each in directory.parents if (each / "task.toml").is_file()), directory)
    real, allowed = path.resolve(), (task, *readable)
    if path.is_relative_to(task) and not any(real.is_relative_to(each.resolve()) for each in allowed):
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
