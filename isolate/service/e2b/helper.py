"""Running `inside/tasks.py` in a guest. What comes back is the guest's word, and is only passed on."""

from __future__ import annotations

import errno
import functools
import json
from importlib import resources
from typing import IO, Any

from ...errors import printable
from ...handles.sandbox import AsyncSandbox
from ...handles.spawned import AsyncSpawned
from ...session.calls.call import Call
from ...session.drivers.in_loop import run_async
from ...session.ops.arguments import guest_user
from ...session.ops.execute import finish, script_request, streams_of
from ...shared.messages import ScriptRequest
from ..core.refusal import Refusal

_SECONDS = 300
_LONGEST_ANSWER = 16 * 2**20


@functools.cache
def source(name: str) -> str:
    return resources.files(__package__).joinpath("inside", f"{name}.py").read_text()


def _request(sandbox: AsyncSandbox, user: str | None, task: str, arguments: object) -> ScriptRequest:
    code = f"{source('tasks')}\nmain({task}, given)"
    request = script_request(sandbox._core, code, {"given": arguments}, ["<e2b>"])
    # The agent's own Python, since an image may have none.
    request.update({"user": guest_user(sandbox.policy, user), "agents_python": True, "preload": ()})
    request["cwd"] = "/"
    return request


async def ask(
    sandbox: AsyncSandbox, user: str | None, task: str, *arguments: object, input: IO[bytes] | None = None
) -> Any:
    request = _request(sandbox, user, task, list(arguments))
    streams = streams_of(sandbox._core, input, None, None, _LONGEST_ANSWER)
    result = await run_async(finish(sandbox._core, request, streams, _SECONDS, None))
    if result.truncated:
        raise Refusal(400, "There are too many files to report. Ask for a smaller directory or depth.")
    if not result.ok:
        cause = printable(result.stderr[-300:].strip().removeprefix("isolate: ")) or result.reason
        raise Refusal(400, f"The sandbox could not do that: {cause}")
    return answer_in(result.stdout_bytes)


async def start(sandbox: AsyncSandbox, user: str | None, task: str, *arguments: object) -> AsyncSpawned:
    """A task that goes on, with an answer on each line."""
    request: Any = {**_request(sandbox, user, task, list(arguments)), "follow": True, "stdin": True}
    request |= {"max_output": sandbox.policy.limits.output, "programs": [task], "arguments": []}
    call = Call(await run_async(sandbox._core.running()), request)
    return AsyncSpawned(sandbox._core, call)


def answer_in(line: bytes) -> Any:
    try:
        answer = json.loads(line)
        if "errno" not in answer:
            return answer["value"]
        error = OSError(int(answer["errno"]) % 4096, printable(answer["message"][:4096]))
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        raise OSError(errno.EIO, "The sandbox gave no answer, or a malformed one") from None
    raise error
