"""Operations as generators, and the two drivers that run them.

An operation yields a step whenever it would block. `run_blocking` does the step in the calling thread, and
`run_async` awaits it. Ctrl-C or cancellation is thrown into the operation, which may yield more steps to
clean up before it raises.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from . import interrupts

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T = TypeVar("T")
P = ParamSpec("P")
Core = TypeVar("Core")
Core_co = TypeVar("Core_co", covariant=True)


class Notifier:
    """Wakes whoever waits for something to change, from any thread."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []

    def notify(self) -> None:
        for listener in tuple(self.listeners):
            listener()


class Wait(NamedTuple):
    """Wait until `ready()`, asked at each notification. The answer is false if `deadline` came first."""

    notifier: Notifier
    ready: Callable[[], object]
    deadline: float | None = None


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


def run_blocking(operation: Op[T]) -> T:
    return interrupts.shielded(_drive, operation)


def _drive(operation: Op[T]) -> T:
    resume: Callable[[Any], Step] = operation.send
    answer: Any = None
    while True:
        try:
            step = resume(answer)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            answer = None  # an exception held here would be in a cycle with this frame
        try:
            resume, answer = operation.send, _do_blocking(step)
        except BaseException as error:
            resume, answer = operation.throw, error


def _do_blocking(step: Step) -> object:
    if isinstance(step, Offload):
        outcome = step.function()
        interrupts.deliver()
        return outcome
    if isinstance(step, Notify):
        outcome = interrupts.exposed(step.function, step.argument)
        if isinstance(outcome, Coroutine):
            outcome.close()
            raise TypeError(f"{step.function!r} is async: use AsyncSandbox, or pass a plain function")
        return outcome
    notified = threading.Lock()
    notified.acquire()

    def wake() -> None:
        if notified.locked():
            with contextlib.suppress(RuntimeError):  # two threads notified at once
                notified.release()

    step.notifier.listeners.append(wake)
    try:
        interrupts.deliver()
        while not step.ready():
            left = -1 if step.deadline is None else max(0, step.deadline - time.monotonic())
            if not interrupts.exposed(notified.acquire, True, left):
                return bool(step.ready())
        return True
    finally:
        step.notifier.listeners.remove(wake)


async def run_async(operation: Op[T]) -> T:
    resume: Callable[[Any], Step] = operation.send
    answer: Any = None
    while True:
        try:
            step = resume(answer)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            answer = None
        try:
            resume, answer = operation.send, await _do_async(step)
        except GeneratorExit:
            raise
        except BaseException as error:
            resume, answer = operation.throw, error


async def _do_async(step: Step) -> object:
    import asyncio
    import inspect

    loop = asyncio.get_running_loop()
    if isinstance(step, Offload):
        return await _finish(loop.run_in_executor(None, step.function))
    if isinstance(step, Notify):
        outcome = step.function(step.argument)
        return await outcome if inspect.isawaitable(outcome) else outcome
    if step.ready():
        await asyncio.sleep(0)  # a flood of output must not starve other tasks, or put off cancellation
        return True
    notified = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(notified.set)

    step.notifier.listeners.append(wake)
    # Not `asyncio.timeout`: before Python 3.11.3 it raises CancelledError in a task that is cleaning up.
    expired = False

    def expire() -> None:
        nonlocal expired
        expired = True
        notified.set()

    timer = None if step.deadline is None else loop.call_later(step.deadline - time.monotonic(), expire)
    try:
        while not step.ready():
            if expired:
                return False
            await notified.wait()
            notified.clear()
        return True
    finally:
        if timer:
            timer.cancel()
        step.notifier.listeners.remove(wake)


async def _finish(work: asyncio.Future[T]) -> T:
    """Hold a cancellation back until the thread is done, so that cleaning up does not race with it."""
    import asyncio

    cancellation = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        work.exception()
        raise cancellation
    return work.result()


class Facade(Protocol[Core_co]):
    @property
    def _core(self) -> Core_co: ...


def blocking(operation: Callable[Concatenate[Core, P], Op[T]]) -> Callable[Concatenate[Facade[Core], P], T]:
    """Make a method of a sync class from an operation of its `_core`, with the same signature and docs."""

    @functools.wraps(operation)
    def method(self: Facade[Core], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return run_blocking(operation(self._core, *arguments, **keywords))

    return method


def awaitable(
    operation: Callable[Concatenate[Core, P], Op[T]],
) -> Callable[Concatenate[Facade[Core], P], Coroutine[Any, Any, T]]:
    """The same for an async class."""

    @functools.wraps(operation)
    async def method(self: Facade[Core], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await run_async(operation(self._core, *arguments, **keywords))

    return method
