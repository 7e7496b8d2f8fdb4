"""What happens where files cannot go on disk. Nothing here needs Linux."""

from __future__ import annotations

import attrs

from ....errors import UnsupportedError
from ....host import caller
from ....plan import Plan
from ....plan.storage import io_limits, room_in_memory


def in_memory_instead(plan: Plan, cause: str, remedy: str) -> Plan:
    """A disk that the caller asked for is refused. One that isolate chose is given up, with a warning."""
    policy = plan.policy
    if policy.storage:
        raise UnsupportedError(f"storage: {cause}. {remedy}")
    caller.warn(
        f"limits.disk does not fit in memory, and {cause}. So files get {room_in_memory(policy.limits) >> 20}"
        f" MiB of memory at most. {remedy} To accept that, pass storage='memory'."
    )
    plan = attrs.evolve(plan, policy=attrs.evolve(policy, storage="memory"))
    refuse_io_limits(plan, cause, remedy)
    return plan


def refuse_io_limits(plan: Plan, cause: str, remedy: str) -> None:
    for name in io_limits(plan.policy.limits):
        raise UnsupportedError(f"limits.{name}: {cause}. {remedy}")
