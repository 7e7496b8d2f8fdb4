"""Copies of a sandbox."""

from __future__ import annotations

import attrs

from ..calls.tools import Toolbox
from ..drivers.steps import Op
from ..running import RunningSandbox
from ..session import Session
from . import fork_memory


def fork(session: Session, *, memory: bool) -> Op[Session]:
    """Return the twin, started."""
    if not isinstance(memory, bool):
        raise TypeError(f"memory must be True or False, not {memory!r}")
    if memory:
        source = yield from fork_memory.take(session)
        try:
            assert source.running
            twin = twin_of(session, source.running)
            # Planned anew, its mounts could differ from those that the guest remembers.
            twin.plan, twin.source = attrs.evolve(session.plan, id=twin.plan.id), source
            yield from twin.open()
        finally:
            source.checkpoint.discard()
        return twin
    running = yield from session.running()
    yield from running.after_call()
    twin = twin_of(session, running)
    twin.restore = running
    yield from session.installing.acquire()  # half an install would be copied as broken packages
    try:
        yield from twin.open()
    finally:
        twin.restore = None
        session.installing.release()
    return twin


def twin_of(session: Session, running: RunningSandbox) -> Session:
    """A session with a new id and the same settings, not yet started."""
    twin = Session(session.backend, session.policy, session.plan.image, session.plan.preload, session.service)
    twin.narrowed = running.rules
    if tools := session.toolbox:
        twin.toolbox = Toolbox(
            tools.functions, session.policy.limits.output, tools.loop, session.plan.request_size
        )
    return twin
