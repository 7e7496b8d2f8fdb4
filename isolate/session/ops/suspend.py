"""A running sandbox's memory in a directory, for this process or a later one to go on from. These block."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs

from ...backends.base import Exportable, Importing
from ...backends.support import bundle
from ...errors import SnapshotError
from ...host.durable import sync
from ...plan import Plan
from ...shared import plain
from .. import storage
from ..drivers.in_thread import run_blocking
from ..mirror.merge import Side
from ..session import ForkSource, Session
from . import fork_memory

_CHECKPOINT, _STATE, _FINGERPRINT = "checkpoint", "state", "fingerprint"


def is_possible(session: Session) -> bool:
    backend = session.backend
    return not session.policy.gpus and isinstance(backend, Importing) and backend.can_checkpoint()


def save(session: Session, directory: Path) -> None:
    """The sandbox goes on. `directory` must not exist, and has to be private: it gets all the memory."""
    source = run_blocking(fork_memory.take(session))
    try:
        assert isinstance(source.checkpoint, Exportable)
        (directory / _CHECKPOINT).mkdir(parents=True)
        state = {
            "backend": source.checkpoint.export(directory / _CHECKPOINT),
            "installs": session.installs,
            "tracker": session.tracker.beginning(),
            "mirror": [[(side.agreed, side.now) for side in sides] for sides in source.mirror or ()],
        }
    finally:
        source.checkpoint.discard()
    (directory / _STATE).write_bytes(plain.encode(state))
    (directory / _FINGERPRINT).write_bytes(_fingerprint(session, session.plan))
    for path in (*directory.rglob("*"), directory):
        sync(path)


def resume(session: Session, directory: Path) -> None:
    """Start a new session from what `save` wrote. If this raises, the session is of no more use."""
    if session.policy.mounts:
        session._search_mounts()
    with ExitStack() as cleanup:
        plan = storage.possible_plan(session.backend, session.plan).unpacked(cleanup)
        if not is_possible(session) or (directory / _FINGERPRINT).read_bytes() != _fingerprint(session, plan):
            raise SnapshotError("Its policy, its image, the host's settings or isolate itself have changed.")
        assert isinstance(session.backend, Importing)
        state: Any = plain.decode((directory / _STATE).read_bytes())
        checkpoint = session.backend.import_checkpoint(directory / _CHECKPOINT, state["backend"])
        cleanup.callback(checkpoint.discard)
        session.installs = state["installs"]
        session.tracker.begin_as(state["tracker"])
        mirror = [(Side(*host), Side(*guest)) for host, guest in state["mirror"]]
        session.source = ForkSource(session, None, checkpoint, mirror)
        run_blocking(session.open())


def _fingerprint(session: Session, plan: Plan) -> bytes:
    """Of all that the guest remembers and cannot be told anew: its wall, and the guest agent's own code."""
    policy = attrs.evolve(session.policy, require=())  # a set has no fixed order, and each start checks it
    wall = (session.backend, policy, plan.layout, plan.redirect, plan.image_id, plan.python, plan.on_disk)
    agent = sorted(text for _, text, _ in bundle.modules().values())
    return hashlib.sha256(ascii((wall, agent)).encode()).hexdigest().encode()
