"""The async driver: it awaits an operation's steps in the running asyncio loop."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ...host import caller
from .steps import Notify, Offload, Op, Step

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

T = TypeVar("T")

# More starts at once than this would only make each other late.
_MOST_THREADS = 32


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

    loop = asyncio.get_running_loop()
    if isinstance(step, Offload):
        return await _finish(loop.run_in_executor(_threads(), caller.for_another_thread(step.function)))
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


@functools.cache
def _threads() -> Executor:
    """Our own, since the application may keep its loop's default executor busy."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="isolate-async")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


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
