"""The walls, and how one is chosen. Nothing outside this package asks which backend it has."""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import TYPE_CHECKING

from ..errors import BackendUnavailableError, PolicyError, suggest
from .base import Backend
from .selection import installed

if TYPE_CHECKING:  # each is imported on first use, since most need Linux or an extra
    from .container import Container
    from .firecracker import Firecracker
    from .gvisor import Gvisor
    from .landlock import Landlock
    from .process import Process

__all__ = ["Backend", "Container", "Firecracker", "Gvisor", "Landlock", "Process"]

_BUILT_IN = {
    "landlock": f"{__name__}.landlock:Landlock",
    "process": f"{__name__}.process:Process",
    "container": f"{__name__}.container:Container",
    "gvisor": f"{__name__}.gvisor:Gvisor",
    "firecracker": f"{__name__}.firecracker:Firecracker",
}
_DEEPEST_FIRST = ("firecracker", "gvisor", "container", "process", "landlock")
_STRONGEST = "strongest"
# For an error: the backend that someone means who names what it runs on.
_BY_RUNTIME = {
    **dict.fromkeys(("docker", "podman", "oci"), "container"),
    **dict.fromkeys(("vm", "microvm", "kvm"), "firecracker"),
    "runsc": "gvisor",
}


def __getattr__(name: str) -> type[Backend]:
    for reference in _BUILT_IN.values():
        if reference.endswith(f":{name}"):
            found: type[Backend] = pkgutil.resolve_name(reference)
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def resolve(backend: str | Backend | None) -> Backend:
    """The backend that the caller, or else ISOLATE_BACKEND, names. A named one never falls back."""
    if not isinstance(backend, str | type | None) and isinstance(backend, Backend):  # the last is slow
        _check_kernel(backend.name)
        return backend
    if backend is None and not os.environ.get("ISOLATE_BACKEND") and sys.platform == "linux":
        from .selection.default import default_backend

        _check_kernel("process")
        return default_backend()
    field = "backend" if backend is not None else "ISOLATE_BACKEND"
    name = backend if backend is not None else os.environ.get("ISOLATE_BACKEND") or "process"
    if not isinstance(name, str):
        raise PolicyError(f"backend: {name!r} is neither a name nor a backend object.")
    if name == _STRONGEST:
        from .selection.strongest import strongest

        name = strongest(names_by_depth())
    if name in _BUILT_IN and name != "container" and sys.platform != "linux":
        raise BackendUnavailableError(
            f"The {name} backend needs Linux, and this is {sys.platform}.",
            "Run in a Linux VM or under WSL 2, or use backend='container' with an image.",
        )
    if name in _BUILT_IN:
        _check_kernel(name)
        built_in: Backend = pkgutil.resolve_name(_BUILT_IN[name])()
        return built_in
    if name not in installed.registered():
        advice = suggest(_BY_RUNTIME.get(name.lower(), name), [*names(), _STRONGEST])
        raise PolicyError(f"{field}: unknown backend {name!r}. {advice}")
    return installed.load(name, installed.registered()[name])


def _check_kernel(name: str) -> None:
    """An engine may run on another machine, and a third party's backend knows its own needs."""
    if name in _BUILT_IN and name != "container" and sys.platform == "linux":
        from .selection import host_kernel

        host_kernel.check()


def with_own_kernel(backend: Backend) -> Backend:
    """gVisor, in place of a built-in backend that is less deep."""
    less_deep = _DEEPEST_FIRST[_DEEPEST_FIRST.index("gvisor") + 1 :]
    return resolve("gvisor") if backend.name in less_deep else backend


def names_by_depth() -> list[str]:
    """The built-in backends, deepest first."""
    return sorted(_BUILT_IN, key=_DEEPEST_FIRST.index)


def names() -> list[str]:
    """Those, and then the ones that other packages have registered."""
    return list(dict.fromkeys([*names_by_depth(), *sorted(installed.registered())]))
