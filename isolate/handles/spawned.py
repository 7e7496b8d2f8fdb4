"""A command that runs alongside the caller, with a handle like `subprocess.Popen`."""

from __future__ import annotations

import errno
import subprocess
from collections.abc import Callable
from typing import Self

import attrs

from ..session.calls.call import Call
from ..session.calls.exchange import write_all
from ..session.drivers.methods import awaitable, blocking
from ..session.drivers.steps import Op, deadline_in
from ..session.ops import arguments
from ..session.session import Session
from ..shared.multiplexer import STDERR, STDIN, STDOUT

_SIGTERM, _SIGNALS = 15, range(65)


class Reading:
    def __init__(self, call: Call, lane: int, limit: int) -> None:
        self._call = call
        self._lane = lane
        self._limit = limit
        self._buffer = bytearray()

    def read(self, size: int = -1, *, timeout: float | None = None) -> Op[bytes]:
        """`size` bytes, or fewer at the end; without a size, all until the end, up to `limits.output`."""
        yield from self._fill(lambda: 0 <= size <= len(self._buffer), max(size, self._limit), timeout)
        return self._take(size)

    def read1(self, size: int = -1, *, timeout: float | None = None) -> Op[bytes]:
        """What has arrived, up to `size` bytes. It waits only if nothing has."""
        yield from self._fill(lambda: self._buffer or not size, self._limit, timeout)
        return self._take(size)

    def readline(self, *, timeout: float | None = None) -> Op[bytes]:
        """One line, with its line end. It is empty at the end of the stream."""
        searched = 0

        def has_line() -> bool:
            nonlocal searched
            start, searched = searched, len(self._buffer)
            return self._buffer.find(b"\n", start) >= 0

        yield from self._fill(has_line, self._limit, timeout)
        return self._take(self._buffer.find(b"\n") + 1 or -1)

    def _fill(self, enough: Callable[[], object], limit: int, timeout: float | None) -> Op[None]:
        """Whatever this raises, the bytes so far stay to be read."""
        deadline = deadline_in(timeout)
        while not enough():
            if len(self._buffer) > limit:
                raise OSError(
                    errno.EFBIG, "More than limits.output is waiting; read it in parts, with read(size)"
                )
            if (goes_on := (yield from self._more(deadline))) is None:
                raise TimeoutError(f"not enough output within {timeout} s")
            if not goes_on:
                return

    def _more(self, deadline: float | None) -> Op[bool | None]:
        """Add to the buffer, and say whether the stream goes on. None if the deadline came first."""
        call, lane = self._call, self._call.channel.lanes[self._lane]
        if not (yield call.wait(lambda: lane.buffer or lane.ended, deadline)):
            return None
        ended = lane.ended or call.over
        self._buffer += call.read(self._lane)
        return not ended

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer if size < 0 else self._buffer[:size])
        del self._buffer[: len(data)]
        return data


@attrs.frozen
class Writing:
    _call: Call

    def write(self, data: bytes | str, *, timeout: float | None = None) -> Op[int]:
        """Send all of `data`, waiting while the command is behind. Nothing is buffered."""
        if self._call.channel.lanes[STDIN].ending:
            raise ValueError("stdin is closed")
        encoded = data.encode() if isinstance(data, str) else memoryview(data).tobytes()
        if (yield from write_all(self._call, encoded, deadline_in(timeout))):
            return len(data)
        if self._call.over:
            raise BrokenPipeError(errno.EPIPE, "The command has ended")
        raise TimeoutError(f"the command did not take its input within {timeout} s")

    def flush(self) -> Op[None]:
        """Does nothing, since `write` does not buffer."""
        yield from ()

    def close(self) -> Op[None]:
        """End the command's input. On a terminal this types Ctrl-D."""
        self._call.write(b"")
        yield from ()


@attrs.frozen
class Control:
    call: Call
    argv: list[str]

    def poll(self) -> Op[int | None]:
        """The exit code (128+N for signal N), or None while the command runs."""
        if not self.call.outcome and not self.call.over:
            return None
        return (yield from self._exit_code())

    def wait(self, timeout: float | None = None) -> Op[int]:
        """Wait for the exit code. After `timeout` seconds, raise `subprocess.TimeoutExpired`."""
        if not (yield self.call.wait(lambda: self.call.outcome, deadline_in(timeout))):
            raise subprocess.TimeoutExpired(self.argv, timeout or 0)
        return (yield from self._exit_code())

    def _exit_code(self) -> Op[int]:
        outcome, _ = yield from self.call.conclude()
        yield from self.call.running.after_call()
        return outcome.exit_code

    def send_signal(self, number: int) -> Op[None]:
        """Signal the command itself."""
        if number not in _SIGNALS:
            raise ValueError(f"{number!r} is not a signal")
        self.call.send({"signal": int(number)})
        yield from ()

    def terminate(self) -> Op[None]:
        """Send SIGTERM to the command itself."""
        yield from self.send_signal(_SIGTERM)

    def kill(self) -> Op[None]:
        """Kill the command and all that it started."""
        self.call.stop()
        yield from ()

    def resize(self, rows: int, columns: int) -> Op[None]:
        """Change the size of the command's terminal."""
        if not self.call.channel.request.get("terminal"):
            raise ValueError("the command has no terminal; start it with pty=True")
        self.call.send({"resize": arguments.terminal_size(rows, columns)})
        yield from ()

    def close(self) -> Op[None]:
        """Kill the command if it still runs, and drop its unread output."""
        yield from self.call.abandon()


@attrs.frozen
class Output:
    """A command's stdout or stderr, as bytes. A read that passes its `timeout` raises `TimeoutError`."""

    _core: Reading = attrs.field(repr=False)

    read = blocking(Reading.read)
    read1 = blocking(Reading.read1)
    readline = blocking(Reading.readline)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if line := self.readline():
            return line
        raise StopIteration


@attrs.frozen
class AsyncOutput:
    """The methods of `Output`, awaitable."""

    _core: Reading = attrs.field(repr=False)

    read = awaitable(Reading.read)
    read1 = awaitable(Reading.read1)
    readline = awaitable(Reading.readline)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration


@attrs.frozen
class Input:
    """A command's stdin."""

    _core: Writing = attrs.field(repr=False)

    write = blocking(Writing.write)
    flush = blocking(Writing.flush)
    close = blocking(Writing.close)


@attrs.frozen
class AsyncInput:
    """The methods of `Input`, awaitable."""

    _core: Writing = attrs.field(repr=False)

    write = awaitable(Writing.write)
    flush = awaitable(Writing.flush)
    close = awaitable(Writing.close)


class _Handle:
    def __init__(self, session: Session, call: Call) -> None:
        request, limit = call.channel.request, session.policy.limits.output
        self._core = Control(call, request["programs"] + request["arguments"])
        self._streams = Writing(call), Reading(call, STDOUT, limit), Reading(call, STDERR, limit)
        self._owner = session  # a sandbox that nothing refers to is closed

    @property
    def pid(self) -> int | None:
        """The command's id in the sandbox; None if it could not be started."""
        return self._core.call.pid

    @property
    def returncode(self) -> int | None:
        """The exit code, once it is known."""
        outcome = self._core.call.outcome
        return outcome.exit_code if outcome else None


class Spawned(_Handle):
    """What `Sandbox.spawn` returns. With a terminal, all output is on `stdout`.

    Output waits until it is read, so a command that writes more than about 1 MiB stalls until then.
    """

    def __init__(self, session: Session, call: Call) -> None:
        super().__init__(session, call)
        self.stdin = Input(self._streams[0])
        self.stdout, self.stderr = map(Output, self._streams[1:])

    poll = blocking(Control.poll)
    wait = blocking(Control.wait)
    send_signal = blocking(Control.send_signal)
    terminate = blocking(Control.terminate)
    kill = blocking(Control.kill)
    resize = blocking(Control.resize)
    close = blocking(Control.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncSpawned(_Handle):
    """What `AsyncSandbox.spawn` returns: the methods of `Spawned`, awaitable."""

    def __init__(self, session: Session, call: Call) -> None:
        super().__init__(session, call)
        self.stdin = AsyncInput(self._streams[0])
        self.stdout, self.stderr = map(AsyncOutput, self._streams[1:])

    poll = awaitable(Control.poll)
    wait = awaitable(Control.wait)
    send_signal = awaitable(Control.send_signal)
    terminate = awaitable(Control.terminate)
    kill = awaitable(Control.kill)
    resize = awaitable(Control.resize)
    close = awaitable(Control.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
