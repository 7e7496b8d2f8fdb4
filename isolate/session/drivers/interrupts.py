"""Ctrl-C, held back until the operation can take it.

Python raises `KeyboardInterrupt` between any two instructions: after a write and before its bookkeeping, or
after a descriptor is opened and before its clean-up is registered. So while the main thread runs an
operation, Ctrl-C strikes only where cancellation would, at a step. A second one is never held back, and
neither is one that has waited for `_LONGEST_HOLD`. A program with a handler of its own is left alone.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...shared.c_modules import signal  # the public module's enums would double the cost of all this

A = TypeVar("A")
T = TypeVar("T")

_LONGEST_HOLD = 2.0


class _Guard:
    """The handler of SIGINT. Only the main thread changes `shielded`."""

    def __init__(self) -> None:
        self.thread = _thread.get_ident()
        self.shielded = True
        self.overdue = False
        self.held: list[object] = []

    def __call__(self, number: int, frame: object) -> None:
        if self.shielded and not self.overdue and not self.held:
            self.held.append(press := object())
            with contextlib.suppress(RuntimeError):  # no thread to be had; a second press still works
                _thread.start_new_thread(self._insist, (press,))
            return
        self.held.clear()
        self.shielded, self.overdue = True, False
        raise KeyboardInterrupt

    def _insist(self, press: object) -> None:
        time.sleep(_LONGEST_HOLD)
        with contextlib.suppress(ValueError):  # it has been delivered
            self.held.remove(press)
            self.overdue = True
            if hasattr(signal, "pthread_kill"):
                signal.pthread_kill(self.thread, signal.SIGINT)
            else:
                _thread.interrupt_main()

    def deliver(self) -> None:
        if self.held:
            with contextlib.suppress(IndexError):  # `_insist` came first
                self.held.pop()
                raise KeyboardInterrupt


def _guard() -> _Guard | None:
    handler = signal.getsignal(signal.SIGINT)
    return handler if type(handler) is _Guard and handler.thread == _thread.get_ident() else None


def shielded(function: Callable[[A], T], argument: A) -> T:
    """Call `function`. A Ctrl-C that it does not let in is raised when it is over."""
    if guard := _guard():
        before, guard.shielded = guard.shielded, True
        try:
            return function(argument)
        finally:
            guard.shielded = before
            if not before:
                guard.deliver()
    is_main = _thread.get_ident() == threading.main_thread().ident
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return function(argument)
    guard = _Guard()
    try:
        with contextlib.suppress(ValueError):  # an embedded interpreter, which gets no signals
            signal.signal(signal.SIGINT, guard)
        return function(argument)
    finally:
        _stand_down()
        guard.deliver()


def exposed(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that Ctrl-C may cut short at any point."""
    guard = _guard()
    if not guard:
        return function(*arguments)
    try:
        guard.shielded = False
        guard.deliver()
        return function(*arguments)
    finally:
        guard.shielded = True


def deliver() -> None:
    """Raise the Ctrl-C that is being held back, if there is one."""
    if guard := _guard():
        guard.deliver()


def _stand_down() -> None:
    if type(signal.getsignal(signal.SIGINT)) is _Guard:  # unless a callback has put in its own
        signal.signal(signal.SIGINT, signal.default_int_handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stand_down)
