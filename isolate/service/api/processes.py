"""Background processes. Output is read by offset, so a request that is lost or cancelled loses none."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ...handles.sandbox import AsyncSandbox
from ...network.streams import race
from ...policy import values
from ..core.processes import Background, Output
from .calls import MOST_INPUT, Call, operation

_FOR_EVER = 1e9


class _Held:
    """Keeps the output that a process's own handle has yet to read. It waits, as a local one does."""

    def __init__(self, process: Background) -> None:
        self.process = process
        self.released = asyncio.Event()
        self._readers: dict[Output, contextlib.ExitStack] = {}
        for output in (process.stdout, process.stderr):
            self.keep_from(output, 0)

    def keep_from(self, output: Output, offset: int) -> None:
        with self._readers.get(output) or contextlib.ExitStack():
            self._readers[output] = reader = contextlib.ExitStack()
            reader.enter_context(output.reader(offset))

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


def _held(call: Call) -> dict[str, _Held]:
    held: dict[str, _Held] = call.entry.live.setdefault("api.processes", {})
    return held


def _record(process: Background) -> dict[str, Any]:
    return {
        "id": process.id,
        "pid": process.pid,
        "argv": list(process.argv),
        "returncode": process.returncode,
    }


def _find(call: Call, id: str) -> Background:
    held = _held(call).get(id)
    return held.process if held else call.entry.processes.find(id=id)


def _seconds(timeout: float | None) -> float | None:
    """NaN becomes 0, since it would upset the order of every client's timers."""
    return None if timeout is None or timeout > _FOR_EVER else max(0.0, timeout)


@contextlib.asynccontextmanager
async def _waiting(call: Call, timeout: float | None) -> AsyncIterator[None]:
    """The block is left quietly when the time is up. Waiting puts off `idle`, but resumes nothing."""
    is_running = call.entry.state == "running"
    async with call.entry.use(stream=True) if is_running else contextlib.nullcontext():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_seconds(timeout)):
                yield


@operation("spawn", like=AsyncSandbox.spawn)
async def spawn(call: Call, hold: bool = False, **arguments: Any) -> dict[str, Any]:
    """Start a command in the background.

    With `hold` it is described in a part `held`, and none of its output is dropped while this reply is open.
    """
    process = await call.entry.spawn(arguments.pop("argv", None), **arguments)
    if hold:
        table = _held(call)
        table[process.id] = held = _Held(process)
        try:
            await call.hold(_record(process))
            await race(held.released.wait(), call.entry.ended.wait())
        finally:
            held.close()
            del table[process.id]
    return _record(process)


@operation("processes")
async def processes(call: Call) -> list[dict[str, Any]]:
    """The background processes that run, and the last few that have ended, oldest first."""
    return list(map(_record, call.entry.processes.list()))


@operation("process.read")
async def read(
    call: Call,
    process: str,
    stream: str = "stdout",
    offset: int = 0,
    timeout: float | None = None,
    holder: bool = False,
) -> dict[str, Any] | None:
    """The `data` from `offset` on, and the `offset` at which it begins, which is later if some was dropped.

    The data is empty at the end, and the result is null after `timeout`. The `holder` gives up what is
    earlier.
    """
    found = _find(call, process)
    output: Output = getattr(found, values.choice("stream", stream, ("stdout", "stderr")))
    if holder and (held := _held(call).get(process)):
        held.keep_from(output, offset)
    with output.reader(offset) as reader:
        start = reader.offset
        async with _waiting(call, timeout):
            return {"offset": start, "data": await reader.read()}
    return None


@operation("process.wait")
async def wait(call: Call, process: str, timeout: float | None = None) -> int | None:
    """The exit code, or null if the command still runs after `timeout`."""
    found = _find(call, process)
    if found.returncode is None:
        async with _waiting(call, timeout):
            await found.wait()
    return found.returncode


@operation("process.write", flows="in")
async def write(call: Call, process: str, timeout: float | None = None) -> None:
    """Send the content to the command's stdin."""
    data = await call.exchange.read_all(MOST_INPUT)
    call.entry.touch()
    await _find(call, process).handle.stdin.write(data, timeout=_seconds(timeout))


@operation("process.close_input")
async def close_input(call: Call, process: str) -> None:
    """End the command's input."""
    await _find(call, process).handle.stdin.close()


@operation("process.send_signal")
async def send_signal(call: Call, process: str, number: object) -> None:
    """Signal the command itself."""
    await _find(call, process).handle.send_signal(number)  # type: ignore[arg-type]


@operation("process.kill")
async def kill(call: Call, process: str) -> None:
    """Kill the command and all that it started."""
    await _find(call, process).handle.kill()


@operation("process.resize")
async def resize(call: Call, process: str, rows: object, columns: object) -> None:
    """Change the size of the command's terminal."""
    await _find(call, process).handle.resize(rows, columns)  # type: ignore[arg-type]


@operation("process.close")
async def close(call: Call, process: str) -> int:
    """Kill the command if it still runs, and forget it. The result is its exit code."""
    found = _find(call, process)
    await call.entry.processes.remove(found)
    if held := _held(call).get(process):
        held.released.set()
    return await found.wait()
