"""Containers whose owner and reaper went together, as in a power cut."""

from __future__ import annotations

import contextlib

from ...host import leftovers
from ...host.engine import Engine
from . import spec


def sweep(engine: Engine) -> None:
    """What cannot be removed now is left for the next time."""
    from docker.errors import APIError

    with engine.trying_to("list its containers"), contextlib.suppress(APIError):
        for row in engine.api.containers(all=True, filters={"label": spec.OWNER_LABEL}):
            if leftovers.is_orphaned(row["Labels"][spec.OWNER_LABEL]):
                with contextlib.suppress(APIError):
                    engine.api.remove_container(row["Id"], v=True, force=True)
