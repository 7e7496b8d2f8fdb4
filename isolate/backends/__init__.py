"""The walls, and how one is chosen. Nothing outside this package asks which backend it has."""

from __future__ import annotations

import os
import pkgutil
import sys

from ..errors import BackendUnavailableError, PolicyError, suggest
from .base import Backend

__all__ = ["Backend", "Container", "Firecracker", "Gvisor", "Landlock", "Process", "resolve"]

ENTRY_POINT_GROUP = "isolate.backends"

_BUILT_IN = {
    "landlock": f"{__name__}.landlock:Landlock",
    "process": f"{__name__}.process:Process",
    "container": f"{__name__}.container:Container",
    "gvisor": f"{__name__}.gvisor:Gvisor",
    "firecracker": f"{__name__}.firecracker:Firecracker",
}
_DEEPEST_FIRST = ("firecracker", "gvisor", "container", "process", "landlock")
_STRONGEST = "strongest"


def __getattr__(name: str) -> type[Backend]:
    for reference in _BUILT_IN.values():
        if reference.endswith(f":{name}"):
            found: type[Backend] = pkgutil.resolve_name(reference)
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def resolve(backend: str | Backend | None) -> Backend:
    """The backend that the caller, or else ISOLATE_BACKEND, names. A named one never falls back."""
    if isinstance(backend, Backend) and not isinstance(backend, type):
        return backend
    if backend is None and not os.environ.get("ISOLATE_BACKEND") and sys.platform == "linux":
        from .default import default_backend

        return default_backend()
    field = "backend" if backend is not None else "ISOLATE_BACKEND"
    name = backend if backend is not None else os.environ.get("ISOLATE_BACKEND") or "process"
    if not isinstance(name, str):
        raise PolicyError(f"backend: {name!r} is neither a name nor a backend object.")
    if name == _STRONGEST:
        from ..audit.strongest import strongest

        name = strongest()
    if name in _BUILT_IN and name != "container" and sys.platform != "linux":
        raise BackendUnavailableError(
            f"The {name} backend needs Linux, and this is {sys.platform}.",
            "Run in a Linux VM or under WSL 2, or use backend='container' with an image.",
        )
    references = _BUILT_IN if name in _BUILT_IN else _registered() | _BUILT_IN
    if name not in references:
        raise PolicyError(f"{field}: unknown backend {name!r}. {suggest(name, [*references, _STRONGEST])}")
    chosen: Backend = pkgutil.resolve_name(references[name])()
    return chosen


def names_by_depth() -> list[str]:
    """The built-in backends, deepest first."""
    return sorted(_BUILT_IN, key=_DEEPEST_FIRST.index)


def names() -> list[str]:
    """Those, and then the ones that other packages have registered."""
    return list(dict.fromkeys([*names_by_depth(), *sorted(_registered())]))


def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
