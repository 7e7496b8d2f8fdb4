"""Work done at the start, so that the first call need not wait for it."""

from __future__ import annotations

from ..errors import preload_error
from ..result import Result
from ..shared.checking import checked
from ..shared.messages import CellRequest, PreloadAnswer
from .calls.exchange import Capture
from .calls.results import Streams, collect
from .drivers.steps import Notifier, Op, Wait, deadline_in
from .files.transfer import checking_reply
from .running import RunningSandbox

# Times the backend's reply timeout: a large library takes far longer to import than a sandbox does to start.
_IMPORT_ALLOWANCE = 60


def preload(running: RunningSandbox) -> Op[None]:
    """Import the plan's modules inside the wall, unless the backend had them ready."""
    plan = running.plan
    if not plan.preload or running.guest.preloaded:
        return
    unexplained = f"one of {', '.join(plan.preload)} (it crashed, hung or ran out of memory)"
    if plan.needs_new_python:
        result = yield from start_interpreter(running)
        failure = result.value if result.ok else f"{unexplained}: {result}"
    else:
        failure = yield from _import_in_agent(running, unexplained)
    if failure:
        raise preload_error(failure if isinstance(failure, str) else unexplained)


def _import_in_agent(running: RunningSandbox, unexplained: str) -> Op[str | None]:
    notifier, connection = Notifier(), running.connection
    channel = connection.open({"op": "preload", "names": running.plan.preload}, notifier.notify)
    deadline = deadline_in(running.guest.reply_timeout * _IMPORT_ALLOWANCE)
    yield Wait(notifier, lambda: channel.closed or connection.ending, deadline)
    if not channel.closed or not channel.messages:
        return unexplained
    with checking_reply(running):
        return checked(PreloadAnswer, channel.messages[0])["failure"]


def start_interpreter(running: RunningSandbox) -> Op[Result]:
    """The result's value names a module that could not be preloaded."""
    plan = running.plan
    request: CellRequest = {
        "op": "cell",
        "code": None,
        "workdir": plan.policy.workdir,
        "preload": plan.preload,
    }
    streams = Streams(None, Capture(1024), Capture(1024))
    return (yield from collect(running, request, streams, running.guest.reply_timeout * _IMPORT_ALLOWANCE))
