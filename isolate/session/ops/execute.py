"""What `run`, `exec` and `shell` have in common: building a request, and seeing it through."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Mapping

from ...errors import SandboxClosedError
from ...policy import values
from ...result import Result
from ...shared.messages import CellRequest, CodeRequest, CommandRequest, PythonOptions, ScriptRequest
from ..calls.exchange import Capture
from ..calls.results import Input, OutputCallback, Streams, collect
from ..calls.timeline import RichOutputCallback
from ..drivers.steps import Op
from ..files import transfer
from ..session import Session
from . import arguments, questions
from .arguments import Timeout

# For each language: its programs, the flag that takes code, and code that runs the file at {path}.
INTERPRETERS = {
    "bash": (["bash", "sh"], "-c", ". '{path}'"),
    "javascript": (["node", "nodejs"], "-e", "(0, eval)(require('fs').readFileSync('{path}', 'utf8'))"),
}
# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 120_000


def cell_request(session: Session, code: str, variables: Mapping[str, object] | None) -> CellRequest:
    plan = session.plan
    request: CellRequest = {"op": "cell", "code": code, "workdir": session.workdir}
    _add_options(request, session, variables)
    if session.installs:
        request["installs"], request["packages"] = session.installs, plan.package_directory
    return request


def script_request(
    session: Session, code: str, variables: Mapping[str, object] | None, argv: list[str]
) -> ScriptRequest:
    request: ScriptRequest = {"op": "script", "code": code, "argv": argv, "wants_value": False}
    _add_options(request, session, variables)
    return request


def _add_options(request: PythonOptions, session: Session, variables: Mapping[str, object] | None) -> None:
    if variables is not None:
        request.update(arguments.encoded_variables(variables, session.plan))
    if session.plan.preload and session.plan.needs_new_python:
        request["preload"] = session.plan.preload


def finish(
    session: Session, request: CodeRequest, streams: Streams, timeout: Timeout, cpu_time: float | None
) -> Op[Result]:
    seconds = arguments.timeout_of(session.plan.policy, timeout)
    if cpu_time is not None:
        request["cpu_time"] = values.seconds("cpu_time", cpu_time)
    running = yield from session.running()
    answerer = functools.partial(questions.answer, session) if request["op"] == "cell" else None
    result = yield from collect(running, request, streams, seconds, session.toolbox, answerer)
    yield from running.after_call()
    if result.ok:
        return result
    from ..hints.explain import with_hint  # its patterns take a while to compile

    return (yield from with_hint(running, request, result))


def interpret(
    session: Session,
    language: str,
    code: str,
    request: CommandRequest,
    streams: Streams,
    timeout: Timeout,
    cpu_time: float | None,
) -> Op[Result]:
    """Run `code` with the language's program in place of that of `request`, whose arguments follow it."""
    programs, flag, loader = INTERPRETERS[language]
    if language == "bash" and "\0" in code:
        raise ValueError("a shell script cannot hold a NUL. Make one with printf, or send it as `input`")
    source, path, user = code.encode(errors="surrogateescape"), None, request.get("user")
    if code.startswith(("-", "+")):
        code = f" {code}"  # or it would be taken for an option
    if len(source) > _LONGEST_ARGUMENT or b"\0" in source:
        path = f"{session.plan.tmp}/.isolate-{secrets.token_hex(8)}"
        code = loader.format(path=path)
    words = [flag, code, *request["arguments"]]
    request = {**request, "programs": programs, "arguments": words}
    try:
        if path:
            # As the user who will run it, or `sandbox` could change what root is about to run.
            running = yield from session.running()
            yield from transfer.write(running, path, source, user)
        result = yield from finish(session, request, streams, timeout, cpu_time)
    except GeneratorExit:
        raise
    except BaseException:
        yield from _remove_source(session, path, user)
        raise
    yield from _remove_source(session, path, user)
    return result


def _remove_source(session: Session, path: str | None, user: str | None) -> Op[None]:
    if path and session.alive:
        with contextlib.suppress(OSError, SandboxClosedError):
            yield from transfer.request(
                (yield from session.running()),
                {"action": "remove", "path": path, "recursive": False},
                user=user,
            )


def streams_of(
    session: Session,
    input: Input | None,
    on_stdout: OutputCallback | None,
    on_stderr: OutputCallback | None,
    max_output: int | str | None = None,
    on_output: RichOutputCallback | None = None,
) -> Streams:
    for name, callback in (("on_stdout", on_stdout), ("on_stderr", on_stderr)):
        if callback is not None and not callable(callback):
            raise TypeError(f"{name} must be a function that takes text, such as sys.stdout.write")
    if on_output is not None and not callable(on_output):
        raise TypeError("on_output must be a function that takes a mapping from MIME type to data")
    limit = values.or_none(values.size, "max_output", max_output) or session.plan.policy.limits.output
    return Streams(input, Capture(limit, on_stdout), Capture(limit, on_stderr), on_output)
