"""`run` and `reset`: code, and the Python interpreter that keeps its state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from ...policy import values
from ...result import ExecutionError, Result
from ..calls.results import Input, OutputCallback
from ..calls.timeline import RichOutputCallback
from ..drivers.steps import Op
from ..session import Session
from . import arguments
from .arguments import FROM_POLICY, Timeout
from .execute import INTERPRETERS, cell_request, finish, interpret, script_request, streams_of

Language = Literal["python", "bash", "javascript"]


def run(
    session: Session,
    code: str,
    *,
    language: Language = "python",
    input: Input | None = None,
    variables: Mapping[str, object] | None = None,
    fresh: bool = False,
    timeout: Timeout = FROM_POLICY,
    cpu_time: float | None = None,
    on_stdout: OutputCallback | None = None,
    on_stderr: OutputCallback | None = None,
    on_output: RichOutputCallback | None = None,
) -> Op[Result]:
    """Run code. Python is a notebook cell: state persists, and the last expression is the value.

    Args:
        language: "bash" and "javascript" run as one-off programs.
        input: Its stdin. Without it, stdin is at end of file.
        variables: Data to bind first: plain data, dates, arrays, frames and the like. Python only.
        fresh: Run Python as a script in a new process, with none of the cells' state.
        timeout: Seconds until all that the call started is ended. None means no limit.
        cpu_time: The same, in CPU seconds.
        on_stdout: Called with each piece of output as it comes, whatever `limits.output` keeps.
        on_output: Called with each of `Result.outputs` as it is shown; with `fresh`, when the script ends.
    """
    arguments.source_text("code", code)
    values.choice("language", language, ("python", *INTERPRETERS))
    streams = streams_of(session, input, on_stdout, on_stderr, on_output=on_output)
    if language == "python":
        yield from session.learn_workdir()
        request = (
            script_request(session, code, variables, ["<script>"])
            if fresh
            else cell_request(session, code, variables)
        )
        return (yield from finish(session, request, streams, timeout, cpu_time))
    if variables:
        raise ValueError(f"variables are for Python only; give {language} its data as `input` or in a file")
    command = arguments.command(session.policy, [language], None, None, None)
    return (yield from interpret(session, language, code, command, streams, timeout, cpu_time))


def reset(session: Session) -> Op[None]:
    """Start over with a new Python interpreter. Files and background processes stay."""
    result = yield from finish(
        session, {"op": "reset"}, streams_of(session, None, None, None), FROM_POLICY, None
    )
    if result.reason == "timeout":
        raise ExecutionError(result)
