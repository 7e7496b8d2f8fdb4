"""Keeps a number of sandboxes in being: starting, ready or leased."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Generic, TypeVar

from ..errors import SandboxClosedError
from ..handles.sandbox import AsyncSandbox, Sandbox
from ..session.drivers.in_thread import run_blocking
from ..session.drivers.steps import Notifier, Op, Wait, deadline_in, offload

S = TypeVar("S", Sandbox, AsyncSandbox)

INHERITED = "This pool belongs to the process that started it. Make a new one here."


class Inventory(Generic[S]):
    def __init__(self, size: int, make: Callable[[], S]) -> None:
        self._size = size
        self._make: Callable[[], S] = make
        self._lock = threading.Lock()
        self._notifier = Notifier()
        # A start that failed holds its place, so that one lease gets the error and one new start follows.
        self._ready: deque[S | Exception] = deque()
        self._leased: set[S] = set()
        self._starters = ThreadPoolExecutor(min(size, os.cpu_count() or 1), "isolate-pool")
        self._owner: int | None = None
        self._closed = False

    def fill(self) -> Op[None]:
        """Wait until every place is taken. A failure closes the pool."""
        try:
            self._begin()
            yield Wait(self._notifier, self._is_settled)
            for sandbox in tuple(self._ready):
                if isinstance(sandbox, Exception):
                    raise sandbox
        except BaseException:
            yield from self.close()
            raise

    def lease(self, timeout: float | None) -> Op[S]:
        self._begin()
        deadline = deadline_in(timeout)
        while True:
            sandbox = self._take()
            if sandbox is None:
                if not (yield Wait(self._notifier, lambda: self._ready or self._closed, deadline)):
                    raise TimeoutError(f"none of the pool's {self._size} sandboxes came free in {timeout} s")
            elif sandbox.alive:
                sandbox._core.begin_lifetime()
                return sandbox
            else:  # it died while it waited
                yield from self.release(sandbox)

    def release(self, sandbox: S) -> Op[None]:
        """Destroy a sandbox, and start another in its place."""
        if self._is_inherited:
            return
        try:
            yield from sandbox._core.close()
        finally:
            with self._lock:
                self._leased.discard(sandbox)
                self._replace()

    def close(self) -> Op[None]:
        """Destroy every sandbox, the leased ones too. Calling this again does nothing."""
        if self._is_inherited:
            return
        with self._lock:
            self._closed = True
        self._notifier.notify()
        yield from offload(self._destroy_all)

    @property
    def _is_inherited(self) -> bool:
        """A fork has none of the threads that start sandboxes."""
        return self._owner not in (None, os.getpid())

    def _is_settled(self) -> bool:
        ready = tuple(self._ready)
        failed = any(isinstance(sandbox, Exception) for sandbox in ready)
        return self._closed or failed or len(ready) + len(self._leased) >= self._size

    def _begin(self) -> None:
        if self._is_inherited:
            raise SandboxClosedError(INHERITED)
        with self._lock:
            if self._closed:
                raise SandboxClosedError("The pool is closed.")
            for _ in range(0 if self._owner else self._size):
                self._replace()
            self._owner = os.getpid()

    def _take(self) -> S | None:
        with self._lock:
            if self._closed:
                raise SandboxClosedError("The pool is closed.")
            if not self._ready:
                return None
            sandbox = self._ready.popleft()
            if isinstance(sandbox, Exception):
                self._replace()
                raise sandbox
            self._leased.add(sandbox)
            return sandbox

    def _replace(self) -> None:
        if not self._closed:
            self._starters.submit(self._start_one)

    def _start_one(self) -> None:
        sandbox: S | Exception
        try:
            sandbox = self._make()
            run_blocking(sandbox._core.stand_by())
        except Exception as error:
            sandbox = error
        with self._lock:
            self._ready.append(sandbox)
        self._notifier.notify()

    def _destroy_all(self) -> None:
        self._starters.shutdown(cancel_futures=True)
        with self._lock:
            sandboxes = [*self._leased, *self._ready]
            self._ready.clear()
        with ExitStack() as each:
            for sandbox in sandboxes:
                if not isinstance(sandbox, Exception):
                    each.callback(run_blocking, sandbox._core.close())
