"""A sandbox's background processes, which any client can find again with their recent output."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from ...errors import SandboxError
from ...handles.spawned import AsyncOutput, AsyncSpawned
from . import tasks
from .refusal import Refusal

KEPT = 256 * 1024
_PIECE = 64 * 1024
_MOST_RUNNING = 256
_MOST_FINISHED = 32
_KILLED = 137


class Output:
    """One stream's last `KEPT` bytes. A reader that is behind holds the command up, and so loses nothing."""

    def __init__(self, changed: _Signal) -> None:
        self.start = 0
        self.ended = False
        self._kept = bytearray()
        self._readers: set[Reader] = set()
        self._changed = changed

    @property
    def end(self) -> int:
        return self.start + len(self._kept)

    @contextlib.contextmanager
    def reader(self, offset: int = 0) -> Iterator[Reader]:
        reader = Reader(self, offset)
        self._readers.add(reader)
        try:
            yield reader
        finally:
            self._readers.discard(reader)
            self._changed.notify()

    async def fill(self, source: AsyncOutput) -> None:
        try:
            while data := await source.read1(_PIECE):
                self._kept += data
                self._changed.notify()
                while any(self.end - reader.offset > KEPT for reader in self._readers):
                    await self._changed.wait()
                excess = max(0, len(self._kept) - KEPT)
                del self._kept[:excess]
                self.start += excess
        finally:
            self.ended = True
            self._changed.notify()


class Reader:
    def __init__(self, output: Output, offset: int) -> None:
        self._output = output
        self.offset = min(max(offset, output.start), output.end)
        self.skipped = max(0, output.start - offset)

    def take(self) -> bytes:
        """What has come since the last read, if anything."""
        output = self._output
        data = bytes(output._kept[self.offset - output.start :])
        if data:
            self.offset += len(data)
            output._changed.notify()
        return data

    async def read(self) -> bytes:
        """It is empty only at the end."""
        while not (data := self.take()) and not self._output.ended:
            await self._output._changed.wait()
        return data


class _Signal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


class Background:
    """`handle` is for input, signals and the terminal's size. Its output is read only through this."""

    def __init__(
        self, handle: AsyncSpawned, argv: Sequence[str], tag: str | None, options: Mapping[str, Any]
    ) -> None:
        self.id = secrets.token_hex(8)
        self.handle, self.pid, self.argv, self.tag, self.options = handle, handle.pid, argv, tag, options
        self._changed = _Signal()
        self.stdout, self.stderr = Output(self._changed), Output(self._changed)
        self._exit = tasks.start(self._await_exit())
        self._work = tasks.start(self._collect())

    @property
    def returncode(self) -> int | None:
        return self._exit.result() if self._exit.done() else None

    @property
    def is_over(self) -> bool:
        """Whether its output has ended too, which a child of its own may hold open."""
        return self._work.done()

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)

    @contextlib.asynccontextmanager
    async def follow(self, *, recent: bool = True) -> AsyncIterator[AsyncIterator[tuple[str, bytes]]]:
        with (
            self.stdout.reader(0 if recent else self.stdout.end) as stdout,
            self.stderr.reader(0 if recent else self.stderr.end) as stderr,
        ):
            yield self._pieces({"stdout": stdout, "stderr": stderr})

    async def _pieces(self, readers: dict[str, Reader]) -> AsyncIterator[tuple[str, bytes]]:
        while True:
            is_quiet = True
            for name, reader in readers.items():
                if data := reader.take():
                    is_quiet = False
                    yield name, data
            if is_quiet and self.stdout.ended and self.stderr.ended:
                return
            if is_quiet:
                await self._changed.wait()

    async def _await_exit(self) -> int:
        try:
            return await self.handle.wait()
        except SandboxError:
            return _KILLED

    async def _collect(self) -> None:
        await asyncio.gather(
            self._fill(self.stdout, self.handle.stdout), self._fill(self.stderr, self.handle.stderr)
        )
        await self.wait()

    async def _fill(self, output: Output, source: AsyncOutput) -> None:
        with contextlib.suppress(SandboxError):
            await output.fill(source)


class Processes:
    def __init__(self) -> None:
        self._all: dict[str, Background] = {}
        self._starting = 0

    @contextlib.contextmanager
    def room(self) -> Iterator[None]:
        """Around a start. Each process costs the service memory that no limit of the sandbox's counts."""
        for process in [each for each in self._all.values() if each.is_over][:-_MOST_FINISHED]:
            del self._all[process.id]
        if self._starting + sum(not each.is_over for each in self._all.values()) >= _MOST_RUNNING:
            raise Refusal(429, f"The sandbox has {_MOST_RUNNING} background processes. Kill one first.")
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    def add(self, process: Background) -> None:
        self._all[process.id] = process

    def list(self) -> Sequence[Background]:
        """The running ones, and the last few that have ended, oldest first."""
        return tuple(self._all.values())

    def find(self, *, id: str | None = None, pid: int | None = None, tag: str | None = None) -> Background:
        for process in reversed(self._all.values()):
            if process.id == id or (pid is not None and process.pid == pid) or (tag and process.tag == tag):
                return process
        raise ProcessLookupError(f"The sandbox has no background process {id or pid or tag!r}.")

    async def remove(self, process: Background) -> None:
        """Kill it if it still runs, and forget it."""
        self._all.pop(process.id, None)
        with contextlib.suppress(SandboxError):
            await process.handle.close()
