"""Copies of a sandbox."""

from __future__ import annotations

import contextlib
import tempfile

import attrs

from ...host.paths import cache_directory
from ..calls.tools import Toolbox
from ..drivers.steps import Op
from ..running import Link
from ..session import Session
from . import fork_memory, snapshot


def fork(session: Session, *, memory: bool) -> Op[Session]:
    """Return the twin, started."""
    if not isinstance(memory, bool):
        raise TypeError(f"memory must be True or False, not {memory!r}")
    if memory:
        likeness = yield from fork_memory.take(session)
        try:
            twin = twin_of(session, likeness.link)
            # Planned anew, its mounts could differ from those that the guest remembers.
            twin.plan, twin.likeness = attrs.evolve(session.plan, id=twin.plan.id), likeness
            yield from twin.open()
        finally:
            likeness.checkpoint.discard()
        return twin
    link = yield from session.link()
    yield from link.after_call()
    with contextlib.ExitStack() as cleanup:
        with snapshot.explained("fork: the copy"):
            # Not in /tmp, which may be held in memory.
            file = cleanup.enter_context(tempfile.TemporaryFile(dir=cache_directory()))
            yield from snapshot.save(session, file)
        twin = twin_of(session, link)
        twin.restore = file
        yield from twin.open()
    return twin


def twin_of(session: Session, link: Link) -> Session:
    """A session with a new id and the same settings, not yet started."""
    twin = Session(session.backend, session.policy, session.plan.image, session.plan.preload)
    twin.narrowed = link.rules
    if tools := session.toolbox:
        twin.toolbox = Toolbox(tools.functions, session.policy.limits.output, tools.loop)
    return twin
