"""Files on disk, for a local engine: a directory of the caller's, which the engine lends like any other."""

from __future__ import annotations

import os
from contextlib import ExitStack

from ...host.engine import Engine
from ...plan import Plan
from ..support.disk import fallback, place
from ..support.disk.directory import Directory
from . import engines, spec


def prepare(
    plan: Plan, engine: Engine, user: tuple[int, int], cleanup: ExitStack
) -> tuple[Plan, Directory | None]:
    """`user` is what the container starts as. The plan may come back with its files in memory."""
    if engines.owner(engine) != os.geteuid() if engine.rootless else spec.has_feature(engine, "userns"):
        cause = "the engine runs containers as another user, who cannot reach your cache"
        return fallback.in_memory_instead(plan, cause, "Use a rootless engine of your own."), None
    remedy = "Use backend='process' or backend='firecracker'."
    fallback.refuse_io_limits(plan, "the container backend cannot hold it", remedy)
    plan = place.checked(plan)
    owner = (os.geteuid(), os.getegid()) if engine.rootless else user
    return plan, Directory(plan, owner, cleanup) if plan.on_disk else None
