"""A command that runs in the background on the service, where any client can find it again."""

from __future__ import annotations

import contextlib
import errno
import subprocess
import time
import weakref
from typing import TYPE_CHECKING, Any, Self, cast

import attrs

from ...errors import SandboxClosedError
from ...handles.spawned import AsyncOutput, Output, Reading
from ...host import caller
from ...session.drivers.methods import awaitable, blocking
from ...session.drivers.steps import Op, OpLock, deadline_in
from ...shared.frames import MAX_DATA
from .remote import Remote

if TYPE_CHECKING:
    from .transport import Reply


class Process:
    """While `hold` is open, the service keeps all the output that this has yet to read."""

    def __init__(self, remote: Remote, record: dict[str, Any], hold: Reply | None = None) -> None:
        self.remote, self.record = remote, record
        self._release = weakref.finalize(self, hold.close if hold else _nothing)
        self.is_holder, self.closed = hold is not None, False

    def call(self, name: str, content: bytes | None = None, **arguments: object) -> Op[Any]:
        return self.remote.call(f"process.{name}", {"process": self.record["id"], **arguments}, content)

    def poll(self) -> Op[int | None]:
        """The exit code (128+N for signal N), or None while the command runs."""
        return self._exit_code(0)

    def wait(self, timeout: float | None = None) -> Op[int]:
        """Wait for the exit code. After `timeout` seconds, raise `subprocess.TimeoutExpired`."""
        if (code := (yield from self._exit_code(timeout))) is None:
            raise subprocess.TimeoutExpired(self.record["argv"], timeout or 0)
        return code

    def _exit_code(self, timeout: float | None) -> Op[int | None]:
        if self.record["returncode"] is None:
            self.record["returncode"] = yield from self.call("wait", timeout=timeout)
        code: int | None = self.record["returncode"]
        return code

    def close(self) -> Op[None]:
        """Kill the command if it still runs, and drop its unread output."""
        try:
            if not self.closed:
                with _unless_gone():
                    self.record["returncode"] = yield from self.call("close")
        finally:
            self.closed = True
            self._release()

    def write(self, data: bytes | str, *, timeout: float | None = None) -> Op[int]:
        """Send all of `data`, waiting while the command is behind. Nothing is buffered."""
        encoded = data.encode() if isinstance(data, str) else memoryview(data).tobytes()
        deadline = deadline_in(timeout)
        for at in range(0, len(encoded) or 1, MAX_DATA):
            try:
                yield from self.call("write", encoded[at : at + MAX_DATA], timeout=_left(deadline))
            except (SandboxClosedError, ProcessLookupError):
                raise BrokenPipeError(errno.EPIPE, "The command has ended") from None
        return len(data)

    def flush(self) -> Op[None]:
        """Does nothing, since `write` does not buffer."""
        yield from ()

    def close_input(self) -> Op[None]:
        """End the command's input. On a terminal this types Ctrl-D."""
        return self._control("close_input")

    def _control(self, name: str, **arguments: object) -> Op[None]:
        if not self.closed:
            with _unless_gone():
                yield from self.call(name, None, **arguments)

    def send_signal(self, number: int) -> Op[None]:
        """Signal the command itself."""
        return self._control("send_signal", number=number)

    def terminate(self) -> Op[None]:
        """Send SIGTERM to the command itself."""
        return self.send_signal(_SIGTERM)

    def kill(self) -> Op[None]:
        """Kill the command and all that it started."""
        return self._control("kill")

    def resize(self, rows: int, columns: int) -> Op[None]:
        """Change the size of the command's terminal."""
        return self._control("resize", rows=rows, columns=columns)


_SIGTERM = 15


def _nothing() -> None:
    pass


def _unless_gone() -> contextlib.suppress:
    return contextlib.suppress(SandboxClosedError, ProcessLookupError)


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())


class RemoteReading(Reading):
    """Each request says how much has arrived, so one that is cancelled loses nothing."""

    def __init__(self, process: Process, stream: str) -> None:
        self._process, self._stream = process, stream
        self._limit = process.remote.record["output"]
        self._buffer = bytearray()
        self._offset, self._ended = 0, False
        self._lock = OpLock()

    def _more(self, deadline: float | None) -> Op[bool | None]:
        yield from self._lock.acquire()
        try:
            if self._ended or self._process.closed:
                return False
            piece = yield from self._process.call(
                "read",
                stream=self._stream,
                offset=self._offset,
                timeout=_left(deadline),
                holder=self._process.is_holder,
            )
            return None if piece is None else self._add(piece["offset"], piece["data"])
        except SandboxClosedError:
            return False
        finally:
            self._lock.release()

    def _add(self, offset: int, data: bytes) -> bool:
        if self._offset and offset > self._offset:
            caller.warn(
                f"{offset - self._offset} bytes of {self._stream} were no longer kept, and are skipped."
            )
        self._buffer += data
        self._offset, self._ended = offset + len(data), not data
        return not self._ended


@attrs.frozen
class RemoteInput:
    """A command's stdin."""

    _core: Process = attrs.field(repr=False)

    write = blocking(Process.write)
    flush = blocking(Process.flush)
    close = blocking(Process.close_input)


@attrs.frozen
class AsyncRemoteInput:
    """The methods of `RemoteInput`, awaitable."""

    _core: Process = attrs.field(repr=False)

    write = awaitable(Process.write)
    flush = awaitable(Process.flush)
    close = awaitable(Process.close_input)


class _Handle:
    def __init__(self, core: Process) -> None:
        self._core = core
        self._outputs = RemoteReading(core, "stdout"), RemoteReading(core, "stderr")

    @property
    def pid(self) -> int | None:
        """The command's id in the sandbox; None if it could not be started."""
        return cast(int | None, self._core.record["pid"])

    @property
    def argv(self) -> list[str]:
        """The command."""
        return list(self._core.record["argv"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.pid} {self.argv!r}>"


class RemoteSpawned(_Handle):
    """The methods of `Spawned`. One that `processes` found begins at the command's recent output."""

    def __init__(self, core: Process) -> None:
        super().__init__(core)
        self.stdin = RemoteInput(core)
        self.stdout, self.stderr = map(Output, self._outputs)

    poll = blocking(Process.poll)
    wait = blocking(Process.wait)
    send_signal = blocking(Process.send_signal)
    terminate = blocking(Process.terminate)
    kill = blocking(Process.kill)
    resize = blocking(Process.resize)
    close = blocking(Process.close)

    @property
    def returncode(self) -> int | None:
        """The exit code, once the command has ended. Until then, this asks the service."""
        with _unless_gone():
            return self.poll()
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncRemoteSpawned(_Handle):
    """The methods of `AsyncSpawned`."""

    def __init__(self, core: Process) -> None:
        super().__init__(core)
        self.stdin = AsyncRemoteInput(core)
        self.stdout, self.stderr = map(AsyncOutput, self._outputs)

    poll = awaitable(Process.poll)
    wait = awaitable(Process.wait)
    send_signal = awaitable(Process.send_signal)
    terminate = awaitable(Process.terminate)
    kill = awaitable(Process.kill)
    resize = awaitable(Process.resize)
    close = awaitable(Process.close)

    @property
    def returncode(self) -> int | None:
        """The exit code, once `poll` or `wait` has learnt it."""
        return cast(int | None, self._core.record["returncode"])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
