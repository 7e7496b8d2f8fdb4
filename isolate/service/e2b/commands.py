"""Commands and terminals: E2B's `process.Process`, on the core's background processes."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from ...errors import SandboxClosedError
from ...handles.sandbox import AsyncSandbox
from ...network.streams import cancel
from ..core.processes import Background
from ..core.refusal import Refusal
from .exchange import MOST_CONTENT, Handler
from .fields import Fields
from .rpc import Stream, streaming, unary
from .sandboxes import Access, using

# A child in the background may hold the output open for ever. This long a silence after the exit ends it.
_SECONDS_OF_SILENCE = 1.0
_SECONDS_TO_TAKE_INPUT = 60
_KEEPALIVE: object = {"event": {"keepalive": {}}}


def _find(access: Access, request: Fields) -> Background:
    selector = request.within("process")
    process = access.entry.processes.find(pid=selector.get("pid", 0) or None, tag=selector.get("tag", ""))
    if process.returncode is not None:
        raise ProcessLookupError(f"The process {process.pid} has ended.")
    return process


def _size(request: Fields) -> dict[str, int]:
    size = request.within("pty").within("size")
    return {"rows": size.get("rows", 24), "columns": size.get("cols", 80)}


async def start(access: Access, request: Fields, stream: Stream) -> None:
    config, has_terminal = request.within("process"), request.given.get("pty") is not None
    cwd, takes_input = config.get("cwd", ""), request.get("stdin", True)
    options: dict[str, Any] = {"env": config.table("envs"), "cwd": access.path(cwd) if cwd else None}
    options |= {"user": access.user, "timeout": stream.timeout}
    if has_terminal:
        options |= {"pty": True, **_size(request)}
    async with using(access.entry, stream=True) as sandbox:
        deadline = stream.timeout and time.monotonic() + stream.timeout
        argv = [config.need("cmd"), *config.texts("args")]
        process = await access.entry.spawn(argv, tag=request.get("tag", "") or None, **options)
        async with process.follow() as pieces:
            if not (takes_input or has_terminal):
                await process.handle.stdin.close()
            await _report(sandbox, process, pieces, stream, deadline)


async def connect(access: Access, request: Fields, stream: Stream) -> None:
    async with using(access.entry, stream=True) as sandbox:
        process = _find(access, request)
        async with process.follow(recent=False) as pieces:
            await _report(sandbox, process, pieces, stream, None)


async def _report(
    sandbox: AsyncSandbox,
    process: Background,
    pieces: AsyncIterator[tuple[str, bytes]],
    stream: Stream,
    deadline: float | None,
) -> None:
    await stream.send({"event": {"start": {"pid": process.pid or 0}}})
    silent_since: float | None = time.monotonic()

    async def pass_on() -> None:
        nonlocal silent_since
        async for name, data in pieces:
            silent_since, kind = None, "pty" if process.options.get("pty") else name
            await stream.send({"event": {"data": {kind: base64.b64encode(data).decode()}}})
            silent_since = time.monotonic()

    output = asyncio.create_task(pass_on())
    try:
        code = await process.wait()
        is_late = deadline and time.monotonic() >= deadline
        while not (await asyncio.wait([output], timeout=_SECONDS_OF_SILENCE))[0]:
            if silent_since and time.monotonic() - silent_since >= _SECONDS_OF_SILENCE:
                break
    finally:
        await cancel(output)
    if not sandbox.alive:
        raise SandboxClosedError("It ended or was paused while the command ran.")
    if is_late and code:
        raise TimeoutError("The command ran out of time, and was killed")
    status = f"exit status {code}"
    ending = {"exitCode": code, "exited": True, "status": status, **({"error": status} if code else {})}
    await stream.send({"event": {"end": ending}})


async def list_running(access: Access, request: Fields) -> object:
    def described(process: Background) -> object:
        options = process.options
        config = {"cmd": process.argv[0], "args": process.argv[1:], "envs": options.get("env") or {}}
        return {"pid": process.pid, "tag": process.tag, "config": config | {"cwd": options.get("cwd")}}

    async with using(access.entry):
        return {"processes": [described(p) for p in access.entry.processes.list() if p.returncode is None]}


async def send_input(access: Access, request: Fields) -> object:
    given = request.within("input")
    data = base64.b64decode(given.get("stdin", "") or given.get("pty", ""), b"-_")
    async with using(access.entry, stream=True):
        if data:
            await _find(access, request).handle.stdin.write(data, timeout=_SECONDS_TO_TAKE_INPUT)
    return {}


async def close_stdin(access: Access, request: Fields) -> object:
    async with using(access.entry):
        await _find(access, request).handle.stdin.close()
    return {}


async def send_signal(access: Access, request: Fields) -> object:
    signal = request.given.get("signal")
    async with using(access.entry):
        process = _find(access, request)
        if signal in ("SIGNAL_SIGTERM", 15):
            await process.handle.terminate()
        elif signal in ("SIGNAL_SIGKILL", 9):
            await process.handle.kill()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 10)
        else:
            raise Refusal(400, "signal: expected SIGNAL_SIGTERM or SIGNAL_SIGKILL.")
    return {}


async def resize(access: Access, request: Fields) -> object:
    async with using(access.entry):
        await _find(access, request).handle.resize(**_size(request))
    return {}


METHODS: dict[str, Handler] = {
    "Start": streaming(start, _KEEPALIVE),
    "Connect": streaming(connect, _KEEPALIVE),
    "List": unary(list_running),
    "SendInput": unary(send_input, MOST_CONTENT),
    "CloseStdin": unary(close_stdin),
    "SendSignal": unary(send_signal),
    "Update": unary(resize),
}
