"""The sync driver: it does an operation's steps in the calling thread."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from . import interrupts
from .steps import Notify, Offload, Op, Step

T = TypeVar("T")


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
    if step.fast_path and step.fast_path(step.ready):
        interrupts.deliver()
        return True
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
