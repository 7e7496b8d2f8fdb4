"""`describe`: the wall, read back."""

from __future__ import annotations

from ...describe.description import Description
from ..drivers.steps import Op, offload
from ..session import Session


def describe(session: Session) -> Op[Description]:
    """What is enforced, read back from the running system."""
    from ...describe.describe import describe

    running = yield from session.running()
    return (
        yield from offload(lambda: running.while_open(lambda: describe(running.start_check, running.rules)))
    )
