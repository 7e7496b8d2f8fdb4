"""Which engine to use. One that the caller named is never passed over for another."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ...errors import BackendUnavailableError
from . import podman
from .client import INSTALL_SDK, Engine, has_sdk

if TYPE_CHECKING:
    from docker.tls import TLSConfig

SYSTEM_SOCKETS = ("/run/podman/podman.sock", "/var/run/docker.sock")


def connect(cleanup: ExitStack, url: str | None = None) -> Engine:
    """The engine at `url`, else the one that `find` gives. Having none is an error."""
    if not has_sdk():
        raise BackendUnavailableError(
            "Docker and Podman are reached through the `docker` package.", INSTALL_SDK
        )
    if engine := Engine.at(url, cleanup) if url else find(cleanup):
        return engine
    if _switched_off():
        raise BackendUnavailableError("An engine is needed, but ISOLATE_ENGINE is `none`.", "Unset it.")
    raise BackendUnavailableError(
        f"No engine answers at {', '.join(_usual_urls())}, and Podman is not installed.",
        "Install Podman, start rootless Docker, or name a socket that you may use in DOCKER_HOST.",
    )


def find(cleanup: ExitStack) -> Engine | None:
    """The caller's engine, usable until `cleanup` closes. `None` if there is no engine or no SDK."""
    if _switched_off() or not has_sdk():
        return None
    if named := _named():
        url, tls = named
        return Engine.at(url, cleanup, tls)
    if engine := _listening(cleanup):
        return engine
    # Elsewhere Podman is only a client of a virtual machine.
    if sys.platform == "linux" and (program := shutil.which("podman")):
        return Engine.at(podman.serve(program, cleanup), cleanup)
    return None


def _switched_off() -> bool:
    return os.environ.get("ISOLATE_ENGINE") == "none"


def _named() -> tuple[str, TLSConfig | None] | None:
    from docker.context import ContextAPI
    from docker.context.config import get_current_context_name
    from docker.errors import DockerException
    from docker.utils import kwargs_from_env

    try:
        if url := os.environ.get("ISOLATE_ENGINE"):
            return url, None
        if url := os.environ.get("DOCKER_HOST"):
            return url, kwargs_from_env().get("tls")
        if url := os.environ.get("CONTAINER_HOST"):
            return url, None
        name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
        if name == "default":
            return None
        context = ContextAPI.get_context(name)
    except (DockerException, OSError, ValueError) as error:
        raise BackendUnavailableError(
            f"Docker's settings cannot be used: {error}", "Correct them, or name a socket in ISOLATE_ENGINE."
        ) from error
    if context is None or not context.Host:
        raise BackendUnavailableError(
            f"The Docker context {name!r} does not exist.", "Choose one from `docker context ls`."
        )
    return context.Host, context.TLSConfig


def _usual_urls() -> list[str]:
    if sys.platform == "win32":
        return ["npipe:////./pipe/docker_engine"]
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    desktop = os.path.expanduser("~/.docker")
    own = (
        f"{runtime}/podman/podman.sock",
        f"{runtime}/docker.sock",
        f"{desktop}/run/docker.sock",
        f"{desktop}/desktop/docker.sock",
    )
    return [f"unix://{path}" for path in (*own, *SYSTEM_SOCKETS)]


def _listening(cleanup: ExitStack) -> Engine | None:
    """The first rootless engine on a usual socket, else the first of any kind."""
    rootful = None
    for url in _usual_urls():
        if url.startswith("unix:") and not os.access(url.removeprefix("unix://"), os.W_OK):
            continue
        try:
            engine = Engine.at(url, cleanup)
        except BackendUnavailableError:
            continue  # A stopped engine leaves its socket behind.
        if engine.rootless:
            return engine
        rootful = rootful or engine
    return rootful
