"""`exec` and `shell`: one command or script, run to its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...policy.mount import StrPath
from ...result import Result
from ..calls.results import Input, OutputCallback
from ..drivers.steps import Op
from ..session import Session
from . import arguments
from .arguments import FROM_POLICY, Timeout
from .execute import finish, interpret, streams_of


def exec(
    session: Session,
    argv: Sequence[StrPath],
    *,
    input: Input | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    user: str | int | None = None,
    max_output: int | str | None = None,
    timeout: Timeout = FROM_POLICY,
    cpu_time: float | None = None,
    on_stdout: OutputCallback | None = None,
    on_stderr: OutputCallback | None = None,
) -> Op[Result]:
    """Run one command, and return when it exits. Children that it left in the background live on.

    `cwd` is relative to the workdir, `env` adds to the policy's, and `user` needs `allow_root`.
    `max_output` takes the place of `limits.output`. The other arguments are those of `run`.
    """
    request = arguments.command(session.plan.policy, argv, cwd, env, user)
    streams = streams_of(session, input, on_stdout, on_stderr, max_output)
    return (yield from finish(session, request, streams, timeout, cpu_time))


def shell(
    session: Session,
    script: str,
    *,
    input: Input | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    user: str | int | None = None,
    max_output: int | str | None = None,
    timeout: Timeout = FROM_POLICY,
    cpu_time: float | None = None,
    on_stdout: OutputCallback | None = None,
    on_stderr: OutputCallback | None = None,
) -> Op[Result]:
    """Run a script with bash, or with sh where there is no bash. The arguments are those of `exec`."""
    if isinstance(script, list | tuple):
        raise TypeError("script must be text, such as 'ls -l'. For a list of arguments, use exec().")
    arguments.source_text("script", script)
    request = arguments.command(session.plan.policy, ["sh"], cwd, env, user)
    streams = streams_of(session, input, on_stdout, on_stderr, max_output)
    return (yield from interpret(session, "bash", script, request, streams, timeout, cpu_time))
