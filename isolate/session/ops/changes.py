"""`mark` and `changes`: what the sandbox has done to its files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..changes.marks import Mark
from ..changes.tracker import Found
from ..drivers.steps import Op
from ..running import RunningSandbox
from ..session import Session


class Comparison(NamedTuple):
    found: Found
    diff: Callable[[str | None], Op[str]]


def mark(session: Session) -> Op[Mark]:
    """This point in time, for `changes(since=...)`. It copies what has changed since the last mark."""
    running = yield from _up_to_date(session)
    return (yield from session.tracker.mark(running))


def changes(session: Session, since: Mark | None = None, *, ignore: Iterable[str] = ()) -> Op[Comparison]:
    """Files and links added, changed and deleted since a mark or the start, in the workdir and "copy" mounts.

    `ignore` holds patterns, as the lines of a `.gitignore` do.
    """
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("ignore must hold patterns as text, such as ['.venv', '*.pyc']")
    if not isinstance(since, Mark | None):
        raise TypeError(f"since must come from mark(), not be a {type(since).__name__}")
    running = yield from _up_to_date(session)
    unlisted = session.mirror.unlisted() if session.mirror else {}
    found = yield from session.tracker.changes(running, unlisted, since, patterns)

    def diff(directory: str | None) -> Op[str]:
        from ..changes.diff import diff

        return (yield from diff((yield from session.running()), session.tracker, found, since, directory))

    return Comparison(found, diff)


def _up_to_date(session: Session) -> Op[RunningSandbox]:
    running = yield from session.running()
    yield from running.after_call()
    return running
