"""`Pool` and `AsyncPool`."""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self, TypeVar, Unpack

from ..backends import Backend
from ..errors import SandboxClosedError
from ..handles.sandbox import AsyncSandbox, Sandbox, SandboxArguments
from ..policy import Policy, PolicyFields, values
from ..session.drivers.in_loop import run_async
from ..session.drivers.in_thread import run_blocking
from .inventory import INHERITED, Inventory, S
from .jobs import AsyncResults, Results

T = TypeVar("T")
R = TypeVar("R")


def _size(size: int | None) -> int:
    return (os.cpu_count() or 1) if size is None else values.count("size", size)


def _inventory(kind: type[S], size: int, backend: str | Backend | None, arguments: Any) -> Inventory[S]:
    values.check_keys("Pool", arguments, Policy, others=("size", *SandboxArguments.__optional_keys__))
    # This one is never started. It checks the arguments now, and freezes the policy for the rest.
    model = kind(backend, **arguments)
    others = {name: value for name, value in arguments.items() if name not in PolicyFields.__annotations__}
    return Inventory(size, functools.partial(kind, model._core.backend, **{**others, "policy": model.policy}))


class Mapper(abc.ABC):
    """`map`, for a pool that can do one job in a thread."""

    def __init__(self, size: int | None) -> None:
        self.size = _size(size)
        self._workers = ThreadPoolExecutor(self.size, "isolate-job")
        self._owner: int | None = None

    @abc.abstractmethod
    def _do(self, function: Callable[[Sandbox, T], R], item: T) -> R: ...

    def map(
        self,
        function: Callable[[Sandbox, T], R],
        items: Iterable[T],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
    ) -> Results[R]:
        """Call `function(sandbox, item)` for each item, with a fresh sandbox each time.

        The results stream in the order of the items. A job's exception is raised in its turn, or with
        `return_exceptions` is given as its result; the other jobs go on either way. The progress bar is
        shown on a terminal or in a notebook, unless `progress` says otherwise.
        """

        def submit(item: T) -> Future[R]:
            self._owner = self._owner or os.getpid()
            if self._owner != os.getpid():  # a fork has none of the workers
                raise SandboxClosedError(INHERITED)
            try:
                return self._workers.submit(self._do, function, item)
            except RuntimeError:
                raise SandboxClosedError("The pool is closed.") from None

        return Results(submit, items, self.size, progress=progress, return_exceptions=return_exceptions)

    def _drop_jobs(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)


class Pool(Mapper):
    """Keeps sandboxes ready. A used one is destroyed, never reused, and a new one starts in its place.

    Args:
        size: How many exist at once, ready or leased. The default is the number of CPUs.
        backend: This and the other arguments are those of `Sandbox`.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        backend: str | Backend | None = None,
        **arguments: Unpack[SandboxArguments],
    ) -> None:
        super().__init__(size)
        self._inventory = _inventory(Sandbox, self.size, backend, arguments)

    @contextmanager
    def sandbox(self, *, timeout: float | None = None) -> Iterator[Sandbox]:
        """Lease a fresh sandbox. If all are leased, wait; after `timeout` seconds, raise `TimeoutError`."""
        sandbox = run_blocking(self._inventory.lease(timeout))
        try:
            yield sandbox
        finally:
            run_blocking(self._inventory.release(sandbox))

    def _do(self, function: Callable[[Sandbox, T], R], item: T) -> R:
        with self.sandbox() as sandbox:
            return function(sandbox, item)

    def close(self) -> None:
        """Destroy every sandbox, the leased ones too, and drop the jobs that have not begun."""
        self._drop_jobs()
        run_blocking(self._inventory.close())

    def __enter__(self) -> Self:
        run_blocking(self._inventory.fill())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncPool:
    """`Pool` for asyncio. It leases `AsyncSandbox`es, and its jobs are tasks."""

    def __init__(
        self,
        size: int | None = None,
        *,
        backend: str | Backend | None = None,
        **arguments: Unpack[SandboxArguments],
    ) -> None:
        import asyncio

        self.size = _size(size)
        self._inventory = _inventory(AsyncSandbox, self.size, backend, arguments)
        self._turns = asyncio.Semaphore(self.size)
        self._jobs: set[Future[Any]] = set()

    @asynccontextmanager
    async def sandbox(self, *, timeout: float | None = None) -> AsyncIterator[AsyncSandbox]:
        """Lease a fresh sandbox. If all are leased, wait; after `timeout` seconds, raise `TimeoutError`."""
        sandbox = await run_async(self._inventory.lease(timeout))
        try:
            yield sandbox
        finally:
            await run_async(self._inventory.release(sandbox))

    def map(
        self,
        function: Callable[[AsyncSandbox, T], Awaitable[R]],
        items: Iterable[T],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
    ) -> AsyncResults[R]:
        """`Pool.map`, with a coroutine function, for `async for`."""
        import asyncio

        async def job(item: T) -> R:
            async with self._turns, self.sandbox() as sandbox:
                return await function(sandbox, item)

        def submit(item: T) -> Future[R]:
            future = asyncio.run_coroutine_threadsafe(job(item), asyncio.get_running_loop())
            self._jobs.add(future)
            future.add_done_callback(self._jobs.discard)
            return future

        return AsyncResults(submit, items, self.size, progress=progress, return_exceptions=return_exceptions)

    async def close(self) -> None:
        """Destroy every sandbox, the leased ones too, and cancel the jobs."""
        for job in tuple(self._jobs):
            job.cancel()
        await run_async(self._inventory.close())

    async def __aenter__(self) -> Self:
        await run_async(self._inventory.fill())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
