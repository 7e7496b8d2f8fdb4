"""Checkpoints of sandboxes that have imported `preload` and done nothing else, for others to start from."""

from __future__ import annotations

import os
import secrets
import threading

import attrs

from ..backends.base import Backend, Checkpoint, Checkpointing
from ..errors import PolicyError
from ..plan import Plan
from ..plan.host import package_times
from . import warm_up
from .drivers.in_thread import run_blocking
from .running import RunningSandbox

# Each takes room in the cache. The one that was used longest ago goes first.
_MOST_KEPT = 4


@attrs.define
class _Template:
    key: object
    lock: threading.Lock = attrs.field(factory=threading.Lock)
    is_made: bool = False
    checkpoint: Checkpoint | None = None


_templates: list[_Template] = []
_lock = threading.Lock()


def starting_point(backend: Backend, plan: Plan) -> Backend:
    """What to launch the plan with: a template if it can have one, else the backend itself. It blocks."""
    if not (plan.shared_preload and isinstance(backend, Checkpointing) and backend.can_checkpoint()):
        return backend
    blank = plan.as_template(secrets.token_hex(8))
    # What a mount shows is no part of a template, so the layout stands for the mounts.
    policy = attrs.evolve(blank.policy, mounts=())
    template = _find((backend, policy, blank.layout, blank.redirect, blank.preload, package_times()))
    with template.lock:
        if not template.is_made or (template.checkpoint and not template.checkpoint.suits(plan)):
            template.checkpoint, template.is_made = _make(backend, blank), True
        return template.checkpoint or backend


def _find(key: object) -> _Template:
    with _lock:
        template = next((kept for kept in _templates if kept.key == key), None) or _Template(key)
        _templates[:] = [*(kept for kept in _templates if kept is not template), template][-_MOST_KEPT:]
        return template


def _make(backend: Backend, blank: Plan) -> Checkpoint | None:
    running = RunningSandbox(backend, blank)
    try:
        run_blocking(warm_up.preload(running))
    except PolicyError:
        return None  # it may be in a mount. If not, the sandbox's own import fails too, and names it
    else:
        return running.checkpoint()
    finally:
        running.destroy()


def _forget() -> None:
    global _lock
    _templates.clear()
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
