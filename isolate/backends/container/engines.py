"""The caller's engine, found once. Podman takes as long to describe itself as to start a container."""

from __future__ import annotations

import atexit
import os
import platform
import sys
import threading
from contextlib import ExitStack
from typing import Any

import attrs

from ...errors import BackendUnavailableError
from ...host import engine as discovery
from ...host.engine import Engine
from . import orphans

_SETTINGS = ("ISOLATE_ENGINE", "DOCKER_", "CONTAINER", "XDG_", "HOME")

_lock = threading.Lock()
_found: dict[object, tuple[Engine, object]] = {}
# Holds a private Podman service, if one had to be started, until the caller exits.
_kept = ExitStack()
# Never closed in a fork: the service is the parent's.
_inherited: list[ExitStack] = []


def connect(url: str | None, cleanup: ExitStack) -> Engine:
    """A client of its own for each sandbox, since the SDK keeps a connection for every URL that it asked."""
    key = url, tuple(sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS)))
    with _lock:
        engine, socket = _found.get(key, (None, None))
        if engine is None or socket != _socket_identity(engine):
            with ExitStack() as held:
                engine = discovery.connect(held, url)
                _refuse_unusable(engine)
                orphans.sweep(engine)
                if not (socket := _socket_identity(engine)):  # there is no telling when it is another
                    cleanup.enter_context(held.pop_all())
                    return engine
                engine.api.close()
                _found[key] = engine, socket
                _kept.enter_context(held.pop_all())
    api = type(engine.api)(**client_arguments(engine))
    cleanup.callback(api.close)
    return attrs.evolve(engine, api=api)


def client_arguments(engine: Engine) -> dict[str, Any]:
    api = engine.api
    return {"base_url": engine.url, "version": api.api_version, "timeout": api.timeout, "tls": engine.tls}


def socket_path(engine: Engine) -> str | None:
    return engine.url.removeprefix("unix://") if engine.url.startswith("unix://") else None


def owner(engine: Engine) -> int | None:
    """The user whose socket it is."""
    try:
        return os.stat(socket_path(engine) or "").st_uid
    except OSError:
        return None


def shares_kernel(engine: Engine) -> bool:
    """Whether it seems to run on this machine. What depends on that is checked once a container is up."""
    here = sys.platform == "linux" and engine.info.get("KernelVersion") == platform.release()
    return here and socket_path(engine) is not None


def _socket_identity(engine: Engine) -> object:
    """Changes when the engine is restarted, perhaps with other settings."""
    try:
        status = os.stat(socket_path(engine) or "")
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns


def _refuse_unusable(engine: Engine) -> None:
    if engine.url.startswith("ssh:"):
        raise BackendUnavailableError(
            f"The SDK cannot carry a sandbox's stream to {engine.url}.",
            "Forward the engine's socket with `ssh -L`, and name the local end in ISOLATE_ENGINE.",
        )
    if engine.info.get("OSType") != "linux":
        raise BackendUnavailableError(
            f"The engine at {engine.url} does not run Linux containers.", "Switch it to Linux containers."
        )


def _forget() -> None:
    global _lock, _kept
    _inherited.append(_kept)
    _lock, _kept = threading.Lock(), ExitStack()
    _found.clear()


atexit.register(lambda: _kept.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
