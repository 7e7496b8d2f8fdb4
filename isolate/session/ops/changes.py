"""`changes`: what the sandbox has done to its files."""

from __future__ import annotations

from ..drivers.steps import Op
from ..files.changes import Changes
from ..session import Session


def changes(session: Session) -> Op[Changes]:
    """Files and links added, changed and deleted since the start, in the workdir and "copy" mounts."""
    running = yield from session.running()
    yield from running.after_call()
    unlisted = session.mirror.unlisted() if session.mirror else {}
    return (yield from session.tracker.changes(running, unlisted))
