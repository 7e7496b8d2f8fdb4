"""The backends that other packages have installed, by entry point."""

from __future__ import annotations

import pkgutil

from ...errors import BackendUnavailableError
from ..base import Backend

ENTRY_POINT_GROUP = "isolate.backends"


def load(name: str, reference: str) -> Backend:
    remedy = f"Reinstall the package that registers {reference}, or choose another backend."
    try:
        kind = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise BackendUnavailableError(f"The {name} backend cannot be loaded: {error}.", remedy) from error
    backend = kind() if callable(kind) else None
    if not isinstance(backend, Backend):
        raise BackendUnavailableError(f"{reference} is not a class with a `name` and a `launch`.", remedy)
    return backend


def registered() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
