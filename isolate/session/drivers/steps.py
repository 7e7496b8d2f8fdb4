"""Operations as generators, so that one implementation serves sync and async callers.

An operation yields a step whenever it would block. `run_blocking` does the step in the calling thread, and
`run_async` awaits it. Ctrl-C or cancellation is thrown into the operation, which may yield more steps to
clean up before it raises.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class Notifier:
    """Wakes whoever waits for something to change, from any thread."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []

    def notify(self) -> None:
        for listener in tuple(self.listeners):
            listener()


class Wait(NamedTuple):
    """Wait until `ready()`, asked at each notification. The answer is false if `deadline` came first.

    A driver that may block its thread calls `fast_path(ready)` first, which can spare it the wait.
    """

    notifier: Notifier
    ready: Callable[[], object]
    deadline: float | None = None
    fast_path: Callable[[Callable[[], object]], bool] | None = None


class Offload(NamedTuple):
    """Call a function that blocks. It runs to its end, even if the task is cancelled meanwhile."""

    function: Callable[[], Any]


class Notify(NamedTuple):
    """Call one of the user's functions, which under the async driver may be a coroutine function."""

    function: Callable[[Any], object]
    argument: object


Step = Wait | Offload | Notify
Op = Generator[Step, Any, T]


class OpLock:
    """A lock for operations, whichever driver runs them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._notifier = Notifier()

    def acquire(self) -> Op[None]:
        while not self._lock.acquire(blocking=False):
            yield Wait(self._notifier, lambda: not self._lock.locked())

    def release(self) -> None:
        self._lock.release()
        self._notifier.notify()


def deadline_in(seconds: float | None) -> float | None:
    return None if seconds is None else time.monotonic() + seconds


def offload(function: Callable[[], T]) -> Op[T]:
    result: T = yield Offload(function)
    return result


def result_of(future: Future[T]) -> Op[T]:
    """Wait for another thread's work. If the caller is interrupted, that work goes on."""
    notifier = Notifier()
    future.add_done_callback(lambda _: notifier.notify())
    yield Wait(notifier, future.done)
    return future.result()
