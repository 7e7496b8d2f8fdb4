"""Running a request to its end, and making a `Result` of what the guest sent."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any, cast

import attrs

from ...result import ErrorInfo, Result, Usage
from ...shared import Violation, plain
from ...shared.checking import checked
from ...shared.constants import REPLY_PARTS
from ...shared.messages import CodeRequest, PythonOptions, PythonReply
from ...shared.multiplexer import OUTPUTS, QUESTIONS, REPLY, STDERR, STDOUT, VALUE
from ..drivers.steps import Op, offload
from ..running import RunningSandbox
from .call import Call
from .exchange import Capture, Feed, Reader, exchange
from .limit_hints import limit_hint
from .questions import Answerer, Questions
from .stdin import FileFeed
from .timeline import ITEMS_AROUND_OUTPUTS, RichOutputCallback, Timeline
from .tools import Toolbox

Input = str | bytes | IO[bytes] | IO[str]
OutputCallback = Callable[[str], object]

# A value or a traceback gets at least this much room, however small `limits.output` is.
_LEAST_PART = 4096


@attrs.frozen
class Streams:
    """Where a call's input comes from, and where its output goes."""

    input: Input | None
    stdout: Capture
    stderr: Capture
    on_output: RichOutputCallback | None = None
    data: Reader | None = None  # for the value of a `get`


def collect(
    running: RunningSandbox,
    request: CodeRequest,
    streams: Streams,
    timeout: float | None,
    toolbox: Toolbox | None = None,
    answerer: Answerer | None = None,
) -> Op[Result]:
    with running.denials() as denials:
        result = yield from _collect(running, request, streams, timeout, toolbox, answerer)
    return attrs.evolve(result, denials=tuple(denials)) if denials else result


def _collect(
    running: RunningSandbox,
    request: CodeRequest,
    streams: Streams,
    timeout: float | None,
    toolbox: Toolbox | None,
    answerer: Answerer | None,
) -> Op[Result]:
    plan = running.plan
    part = max(plan.policy.limits.output, _LEAST_PART)
    reply = Capture((REPLY_PARTS + 1) * part)
    given, stdout, stderr = streams.input, streams.stdout, streams.stderr
    attached = cast(PythonOptions, request).pop("attached", [])
    if attached and given is None:
        given = b""
    feed = None if given is None else _feed_of(given, attached)
    toolbox = toolbox if toolbox and toolbox.offer(request) else None
    request["max_output"] = part
    if given is not None:
        request["stdin"] = True
    if timeout:
        request["timeout"] = timeout
    call = Call(running, request, ordered=True)
    file_feed = FileFeed.of(call, given, attached) if given is not None and not feed else None  # type: ignore[arg-type]
    if timeout and (stdout.callback or stderr.callback or streams.on_output or toolbox):
        call.time_out_in(timeout)
    timeline = Timeline(part, streams.on_output)
    questions = Questions(call, answerer, timeout)

    def take_outputs(data: bytes) -> Op[None]:
        try:
            yield from timeline.take(data, questions.serve)
        except Violation as violation:
            running.connection.violate(violation)

    readers: dict[int, Reader] = {
        STDOUT: timeline.reader("stdout", stdout),
        STDERR: timeline.reader("stderr", stderr),
        OUTPUTS: take_outputs,
        REPLY: reply.take,
    }
    if streams.data:
        readers[VALUE] = streams.data
    try:
        if toolbox:
            with toolbox.calls(call) as tool_calls:
                yield from exchange(call, feed, {**readers, QUESTIONS: tool_calls.take}, timeout)
        else:
            yield from exchange(call, feed, readers, timeout)
    finally:
        if file_feed:
            file_feed.stop()
    for capture in (stdout, stderr):
        if capture.callback:
            yield from capture.take(b"")
    if file_feed and file_feed.failure:
        raise file_feed.failure
    outcome, reason = yield from call.conclude()
    try:
        # A process that was killed may have left half a reply.
        whole = not outcome.signal and not reply.truncated
        parts = _parse_reply(reply.value() if whole else b"", part, timeline)
    except Violation as violation:
        running.connection.violate(violation)
        yield from offload(running.destroy)
        raise running.error() from None
    yield from timeline.announce()
    error: ErrorInfo | None = parts.get("error")
    if reason in ("timeout", "cpu") and error and error.name == "KeyboardInterrupt":
        error = parts["error"] = _as_timeout(error, reason)
    if reason == "exit" and error:
        reason = "exception"
    advice = ""
    if reason != "exit" or outcome.exit_code:
        advice = limit_hint(plan.policy.limits, reason, timeout if call.timed_out else None)
        if not advice and running.connection.ending:
            advice = str(running.error())
    was_cut_short = parts.pop("truncated", False)
    return Result(
        stdout_bytes=stdout.value(),
        stderr_bytes=stderr.value(),
        exit_code=outcome.exit_code or int(reason != "exit"),
        reason=reason,
        truncated=stdout.truncated or stderr.truncated or was_cut_short,
        state_lost=outcome.state_lost,
        out_of_memory=call.out_of_memory or reason == "memory",
        usage=Usage(call.wall_time, outcome.cpu_time, outcome.peak_memory),
        hint=advice or questions.hint,
        outputs=timeline.outputs,
        order=timeline.order(stdout, stderr),
        **parts,
    )


def _feed_of(given: Input, ahead: list[memoryview]) -> Feed | None:
    """None for an open file, which a thread has to read."""
    if isinstance(given, str):
        return Feed.of(*ahead, given.encode())
    if isinstance(given, bytes | bytearray | memoryview):
        return Feed.of(*ahead, bytes(given))
    if not hasattr(given, "read"):
        raise TypeError(f"input must be text, bytes or an open file, not {type(given).__name__}")
    return None


def _as_timeout(error: ErrorInfo, reason: str) -> ErrorInfo:
    """The interrupt was ours. Its traceback still shows where the cell had got to."""
    message = "the cell ran out of " + ("time" if reason == "timeout" else "CPU time")
    traceback = error.traceback.removesuffix("KeyboardInterrupt\n") + f"TimeoutError: {message}\n"
    return ErrorInfo("TimeoutError", message, traceback)


def _parse_reply(data: bytes, max_output: int, timeline: Timeline) -> dict[str, Any]:
    """Its outputs go to `timeline`."""
    if not data:
        return {}
    items = max_output // plain.ITEM_SIZE
    reply = checked(PythonReply, plain.decode(data, items + ITEMS_AROUND_OUTPUTS))
    value, error = reply.get("value"), reply.get("error")
    if value and len(value) > max_output:
        raise Violation("a value passes the limit")
    for output in reply.get("outputs", ()):
        timeline.add(output)
    return {
        "value": None if value is None else plain.decode(value, items),
        "error": ErrorInfo(error["name"], error["message"], error["traceback"]) if error else None,
        "truncated": reply.get("truncated", False),
    }
