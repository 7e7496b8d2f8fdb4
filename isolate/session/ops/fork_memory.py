"""Copying a sandbox as it runs, through its backend's checkpoint."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import Future

from ...backends.base import Checkpointing
from ...errors import UnsupportedError
from ..drivers.steps import Op, offload, result_of
from ..running import RunningSandbox
from ..session import ForkSource, Session


def take(session: Session) -> Op[ForkSource]:
    """All that another session needs in order to start as a copy of this one."""
    backend = session.backend
    if session.policy.gpus:
        raise UnsupportedError(
            "fork(memory=True): what a GPU holds cannot be copied. fork(memory=False) copies the files."
        )
    if not isinstance(backend, Checkpointing) or not (yield from offload(backend.can_checkpoint)):
        raise UnsupportedError(
            f"fork(memory=True): the {backend.name} backend cannot copy running processes here. That takes "
            "firecracker, or gvisor with a runsc of May 2024 or later. fork(memory=False) copies the files."
        )
    running = yield from session.running()
    yield from running.after_call()  # or both would bring the same changes back, and find them in conflict
    taken = Future[ForkSource]()
    yield from session.installing.acquire()
    try:
        # In a thread of its own, since an interruption halfway would cost the original its stream.
        threading.Thread(target=_take, args=(session, running, taken), name="isolate-checkpoint").start()
        return (yield from result_of(taken))
    except BaseException:
        taken.add_done_callback(_discard)
        raise
    finally:
        session.installing.release()


def _take(session: Session, running: RunningSandbox, taken: Future[ForkSource]) -> None:
    try:
        with session.mirror.standing_still() if session.mirror else contextlib.nullcontext() as mirror:
            taken.set_result(ForkSource(session, running, running.checkpoint(), mirror))
    except Exception as error:
        taken.set_exception(error)


def _discard(taken: Future[ForkSource]) -> None:
    if not taken.exception():
        taken.result().checkpoint.discard()
