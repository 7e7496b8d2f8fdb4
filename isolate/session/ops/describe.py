"""`describe`: the wall, read back."""

from __future__ import annotations

from ...describe.description import Description
from ..drivers.steps import Op, offload
from ..session import Session


def describe(session: Session) -> Op[Description]:
    """What is enforced, read back from the running system."""
    from ...describe.describe import describe

    link = yield from session.link()
    return (yield from offload(lambda: link.while_open(lambda: describe(link.posture, link.rules))))
