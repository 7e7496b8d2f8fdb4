"""`spawn`: a command that runs alongside the caller."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...errors import PolicyError
from ...policy.mount import StrPath
from ..calls.call import Call
from ..drivers.steps import Op, deadline_in
from ..session import Session
from . import arguments


def spawn(
    session: Session,
    argv: Sequence[StrPath] | None = None,
    *,
    pty: bool = False,
    rows: int = 24,
    columns: int = 80,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    user: str | int | None = None,
    timeout: float | None = None,
) -> Op[Call]:
    """Start a command, and return a handle like `subprocess.Popen`.

    Without `argv`, it is the image's `ENTRYPOINT` and `CMD`. With `pty`, it gets a terminal of `rows` by
    `columns`. It runs until `timeout`, if one is given; `limits.timeout` does not apply. The other arguments
    are those of `exec`.
    """
    if argv is None:
        argv = yield from _images_command(session)
    request = arguments.command(session.plan.policy, argv, cwd, env, user)
    if pty:
        request["terminal"] = arguments.terminal_size(rows, columns)
        request["env"] = {"TERM": session.plan.policy.env.get("TERM", "xterm-256color"), **(env or {})}
    seconds = arguments.timeout_of(session.plan.policy, timeout)
    if seconds:
        request["timeout"] = seconds
    call = Call((yield from session.running()), {**request, "follow": True, "stdin": True})
    if seconds:
        call.time_out_in(seconds)
    try:
        if not (yield call.wait(lambda: call.pid or call.outcome, deadline_in(call.running.start_timeout))):
            call.running.connection.violate("a command was never started")
    except BaseException:
        call.discard()
        raise
    if call.running.connection.ending:
        raise call.running.error()
    return call


def _images_command(session: Session) -> Op[Sequence[str]]:
    from ...images import originals

    plan = (yield from session.running()).plan if session.plan.image else session.plan
    if not (plan.image_root and plan.image_id):
        raise PolicyError("spawn: give `argv`. Only an image that isolate has cached names a command itself.")
    if not originals.are_beside(plan.image_root):
        raise PolicyError(
            "spawn: an earlier release cached this image without its command. Run `isolate images pull`."
        )
    if not (command := originals.settings(plan.image_root).command):
        raise PolicyError("spawn: give `argv`, since the image has neither ENTRYPOINT nor CMD.")
    return command
