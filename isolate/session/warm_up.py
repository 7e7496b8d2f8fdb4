"""Work done at the start, so that the first call need not wait for it."""

from __future__ import annotations

from ..errors import preload_error
from ..result import Result
from ..shared.plain import field
from .calls.exchange import Capture
from .calls.results import Streams, collect
from .drivers.steps import Bell, Op, Wait, deadline_in
from .files.transfer import distrusting
from .running import Link

# Times the backend's patience: a large library takes far longer to import than a sandbox does to start.
_IMPORT_ALLOWANCE = 60


def preload(link: Link) -> Op[None]:
    """Import the plan's modules inside the wall, unless the backend had them ready."""
    plan = link.plan
    if not plan.preload or link.guest.preloaded:
        return
    unexplained = f"one of {', '.join(plan.preload)} (it crashed, hung or ran out of memory)"
    if plan.needs_new_python:
        result = yield from start_interpreter(link)
        failure = result.value if result.ok else f"{unexplained}: {result}"
    else:
        failure = yield from _import_in_agent(link, unexplained)
    if failure:
        raise preload_error(failure if isinstance(failure, str) else unexplained)


def _import_in_agent(link: Link, unexplained: str) -> Op[str | None]:
    bell, connection = Bell(), link.connection
    channel = connection.open({"op": "preload", "names": link.plan.preload}, bell.ring)
    deadline = deadline_in(link.guest.patience * _IMPORT_ALLOWANCE)
    yield Wait(bell, lambda: channel.closed or connection.ending, deadline)
    if not channel.closed or not channel.messages:
        return unexplained
    with distrusting(link):
        failure: str | None = field(channel.messages[0], "failure", str, type(None))
    return failure


def start_interpreter(link: Link) -> Op[Result]:
    """The result's value names a module that could not be preloaded."""
    request = {"op": "cell", "code": None, "preload": link.plan.preload}
    streams = Streams(None, Capture(1024), Capture(1024))
    return (yield from collect(link, link.plan, request, streams, link.guest.patience * _IMPORT_ALLOWANCE))
