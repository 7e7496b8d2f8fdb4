"""The commands of `exec_command`, which go on between the model's turns."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import subprocess
import time

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from ... import AsyncSpawned, SandboxError

_TIMED_OUT, _CANNOT_RUN, _KILLED = 124, 126, 137
# How long output may still come after the exit, when a background child keeps the stream open.
_DRAIN = 1.0


def failed(error: Exception) -> PtyExecUpdate:
    """The SDK's tools let an exception end the agent's run, so the model is told instead."""
    return PtyExecUpdate(None, f"isolate: {error}\n".encode(errors="replace"), _CANNOT_RUN, None)


class _Unread:
    """The head and the tail of the output that the model has not had yet."""

    def __init__(self, limit: int) -> None:
        self._half = (limit + 1) // 2
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0

    def add(self, text: str) -> None:
        data, room = text.encode(errors="replace"), self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(len(self._tail) - self._half, 0)
        del self._tail[:excess]
        self._dropped += excess

    def take(self) -> str:
        gap = f"\n[... {self._dropped} bytes left out: limits.output ...]\n" if self._dropped else ""
        data = self._head + gap.encode() + self._tail
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        return data.decode(errors="replace")


class _Command:
    def __init__(self, process: AsyncSpawned, tty: bool, timeout: float | None, limit: int) -> None:
        self.process = process
        self.tty = tty
        self.unread = _Unread(limit)
        self.exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.last_used = time.monotonic()
        self.task = asyncio.create_task(self._follow(timeout))
        self.task.add_done_callback(self._on_done)

    def _on_done(self, task: object) -> None:
        if not self.exit_code.done():
            self.exit_code.set_result(_KILLED)

    async def _follow(self, timeout: float | None) -> None:
        process = self.process
        async with process, asyncio.TaskGroup() as group:
            readers = [group.create_task(self._read(name)) for name in ("stdout", "stderr")]
            if not self.tty:
                await process.stdin.close()
            exit_code, note = await self._wait(timeout)
            await asyncio.wait(readers, timeout=_DRAIN)
            self.unread.add(note)
            self.exit_code.set_result(exit_code)

    async def _read(self, name: str) -> None:
        stream, decoder = getattr(self.process, name), codecs.getincrementaldecoder("utf-8")("replace")
        while data := await stream.read1():
            self.unread.add(decoder.decode(data))
        self.unread.add(decoder.decode(b"", final=True))

    async def _wait(self, timeout: float | None) -> tuple[int, str]:
        try:
            return await self.process.wait(timeout), ""
        except subprocess.TimeoutExpired:
            await self.process.kill()
            return _TIMED_OUT, f"\n[Timed out after {timeout:g} s. limits.timeout sets this.]\n"
        except SandboxError as error:
            return _CANNOT_RUN, f"\nisolate: {error}\n"


class Terminals:
    def __init__(self) -> None:
        self._commands: dict[int, _Command] = {}
        # These outlast a command that leaves a child in the background.
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, process: AsyncSpawned, tty: bool, timeout: float | None, limit: int) -> int:
        if len(self._commands) >= pty_types.PTY_PROCESSES_MAX:
            uses = [(id, each.last_used, each.exit_code.done()) for id, each in self._commands.items()]
            if stale := pty_types.process_id_to_prune_from_meta(uses):
                self._commands.pop(stale).task.cancel()
        id = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[id] = command = _Command(process, tty, timeout, limit)
        self._tasks.add(command.task)
        command.task.add_done_callback(self._tasks.discard)
        return id

    async def first_update(self, id: int, seconds: float | None, max_tokens: int | None) -> PtyExecUpdate:
        reply_timeout = pty_types.clamp_pty_yield_time_ms(10_000 if seconds is None else int(seconds * 1000))
        try:
            return await self._update(id, self._commands[id], reply_timeout / 1000, max_tokens)
        except asyncio.CancelledError:
            if command := self._commands.pop(id, None):  # nobody has learnt its id
                command.task.cancel()
            raise

    async def type(self, id: int, chars: str, seconds: float | None, max_tokens: int | None) -> PtyExecUpdate:
        if not (command := self._commands.get(id)):
            raise PtySessionNotFoundError(session_id=id)
        if chars and not command.tty:
            raise RuntimeError("stdin is not available for this process")  # the SDK looks for these words
        asked = int((seconds or 0) * 1000)
        reply_timeout = (
            pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=asked, input_empty=not chars) / 1000
        )
        try:
            with contextlib.suppress(BrokenPipeError):  # it has ended, as the update will say
                if chars:
                    await command.process.stdin.write(chars.encode(errors="replace"), timeout=reply_timeout)
        except TimeoutError:
            command.unread.add("\n[The command did not take all of its input.]\n")
        return await self._update(id, command, reply_timeout, max_tokens)

    async def _update(
        self, id: int, command: _Command, seconds: float, max_tokens: int | None
    ) -> PtyExecUpdate:
        command.last_used = time.monotonic()
        ended, _ = await asyncio.wait([command.exit_code], timeout=seconds)
        text, tokens = pty_types.truncate_text_by_tokens(command.unread.take(), max_tokens)
        if not ended:
            return PtyExecUpdate(id, text.encode(), None, tokens)
        self._commands.pop(id, None)
        return PtyExecUpdate(None, text.encode(), command.exit_code.result(), tokens)

    async def close(self) -> None:
        self._commands.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
