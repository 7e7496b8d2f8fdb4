"""The results of `map`: in the order of the items, each as soon as it and those before it are done."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

from ..errors import SandboxClosedError
from ..session.drivers.in_loop import run_async
from ..session.drivers.in_thread import run_blocking
from ..session.drivers.steps import Notifier, Op, Wait

R = TypeVar("R")

# Jobs taken on ahead of the one awaited, for each worker. They keep the others busy while one job is slow.
_AHEAD = 64


class _Results(Generic[R]):
    """`submit` starts the job for one item."""

    def __init__(
        self,
        submit: Callable[[Any], Future[R]],
        items: Iterable[Any],
        workers: int,
        *,
        progress: bool | None,
        return_exceptions: bool,
    ) -> None:
        self._jobs: deque[Future[R]] = deque()
        self._bar = _progress_bar(len(items) if isinstance(items, Sized) else None, progress)
        self._submit = submit
        self._items: Iterator[Any] = iter(items)
        self._window = workers * _AHEAD
        self._return_exceptions = return_exceptions
        self._notifier = Notifier()
        self._items_failure: Exception | None = None
        self._top_up()

    def close(self) -> None:
        """Drop the jobs that have not begun."""
        self._items = iter(())
        while self._jobs:
            self._jobs.pop().cancel()
        if self._bar is not None:
            self._bar.close()

    def _top_up(self) -> None:
        while len(self._jobs) < self._window:
            try:
                item = next(self._items)
            except StopIteration:
                return
            except Exception as error:  # raised in its turn, after the results that came before
                self._items, self._items_failure = iter(()), error
                return
            self._jobs.append(self._submit(item))
            self._jobs[-1].add_done_callback(self._ringer(self._notifier, self._bar))

    @staticmethod
    def _ringer(notifier: Notifier, bar: Any) -> Callable[[Future[R]], None]:
        def on_done(job: Future[R]) -> None:
            if bar is not None and not job.cancelled():
                with bar.get_lock():
                    bar.update()
            notifier.notify()

        return on_done

    def _next(self) -> Op[Future[R] | None]:
        if not self._jobs:
            self.close()
            failure, self._items_failure = self._items_failure, None
            if failure:
                raise failure
            return None
        try:
            yield Wait(self._notifier, self._jobs[0].done)
            job = self._jobs.popleft()
            self._top_up()
        except BaseException:
            self.close()
            raise
        return job

    def _outcome(self, job: Future[R]) -> Any:
        if job.cancelled():
            raise SandboxClosedError("The pool was closed before this job began.")
        error = job.exception()
        return error if self._return_exceptions and isinstance(error, Exception) else job.result()


class Results(_Results[R]):
    """A job's exception is raised in its turn, and iterating can go on after it."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        job = run_blocking(self._next())
        if job is None:
            raise StopIteration
        result: R = self._outcome(job)
        return result


class AsyncResults(_Results[R]):
    """The same, for `async for`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        job = await run_async(self._next())
        if job is None:
            raise StopAsyncIteration
        result: R = self._outcome(job)
        return result


def _progress_bar(total: int | None, wanted: bool | None) -> Any:
    if wanted is None:
        wanted = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not wanted:
        return None
    from tqdm import tqdm

    return tqdm(total=total, unit="job")
