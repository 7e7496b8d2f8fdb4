"""`sync`: mounts that are not live, brought up to date."""

from __future__ import annotations

from ..drivers.steps import Op
from ..session import Session


def sync(session: Session) -> Op[None]:
    """Bring "rw" mounts up to date. Where they are live, there is nothing to do."""
    yield from session.running()
    if session.mirror:
        yield from session.mirror.sync()
