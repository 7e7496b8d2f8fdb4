"""Sandboxes of a named policy that are started before anyone asks."""

from __future__ import annotations

import asyncio
import logging
from collections import deque

from ...errors import SandboxError
from ...handles.sandbox import AsyncSandbox
from ...session.drivers.in_loop import run_async
from . import decisions, tasks
from .narrowing import Settings

_SECONDS_AFTER_A_FAILURE = 5


class WarmPool:
    """Unlike `AsyncPool`, it gives a sandbox away for good, and nobody ever waits for it."""

    def __init__(self, name: str, settings: Settings, size: int) -> None:
        self.name, self.settings, self._size = name, settings, size
        self.ready: deque[AsyncSandbox] = deque()
        self._taken = asyncio.Event()
        self._filling: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """The first start is awaited, so that a policy which cannot start stops the service at once."""
        await self._add()
        self._filling = tasks.start(self._fill())

    def take(self) -> AsyncSandbox | None:
        self._taken.set()
        while self.ready:
            sandbox = self.ready.popleft()
            if sandbox.alive:
                sandbox._core.begin_lifetime()
                return sandbox
            tasks.start(sandbox.close())
        return None

    async def close(self) -> None:
        if self._filling:
            self._filling.cancel()
            await asyncio.wait([self._filling])
        await asyncio.gather(*(self.ready.pop().close() for _ in range(len(self.ready))))

    async def _add(self) -> None:
        sandbox = self.settings.sandbox()
        await run_async(sandbox._core.stand_by())
        self.ready.append(sandbox)

    async def _fill(self) -> None:
        while True:
            while len(self.ready) < self._size:
                try:
                    await self._add()
                except (SandboxError, OSError) as error:
                    decisions.log("pool-failed", level=logging.ERROR, policy=self.name, cause=str(error))
                    await asyncio.sleep(_SECONDS_AFTER_A_FAILURE)
            self._taken.clear()
            await self._taken.wait()
