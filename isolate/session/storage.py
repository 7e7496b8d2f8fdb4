"""That a sandbox's files go where its policy says, and that their limits are held, on any backend."""

from __future__ import annotations

from ..backends.base import Backend, Guest
from ..errors import UnsupportedError
from ..plan import Plan
from ..plan.storage import io_limits


def possible_plan(backend: Backend, plan: Plan) -> Plan:
    if not plan.on_disk:
        for name in io_limits(plan.policy.limits):
            raise UnsupportedError(f"limits.{name}: it limits files on disk. Add storage='disk'.")
    elif not getattr(backend, "keeps_files_on_disk", False):
        from ..backends.support.disk.fallback import in_memory_instead

        cause = f"the {backend.name} backend cannot keep files on disk"
        return in_memory_instead(plan, cause, "Choose another backend.")
    return plan


def check_io_limits(backend: Backend, plan: Plan, guest: Guest) -> None:
    for name in io_limits(plan.policy.limits).keys() - guest.mechanisms.keys():
        raise UnsupportedError(
            f"limits.{name}: the {backend.name} backend cannot hold this limit. Choose another backend."
        )
