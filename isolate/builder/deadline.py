"""`limits.timeout` for the work that a COPY or an ADD does on the host."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ..images.image import Defect
from ..session.drivers.steps import Op, offload

T = TypeVar("T")


class Deadline:
    """Only the time in `timed` counts, and so not a wait for another build, or a download."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = self._left = seconds or math.inf
        self._end = math.inf

    def timed(self, work: Callable[[], T]) -> Op[T]:
        """A thread cannot be stopped from outside, so `work` has to call `check` as it goes."""

        def counted() -> T:
            self._end = time.monotonic() + self._left
            try:
                return work()
            finally:
                self._left, self._end = self._end - time.monotonic(), math.inf

        return offload(counted)

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise Defect(f"it took more than {self._seconds:g} s", "Copy less, or raise limits.timeout.")

    def each(self, parts: Iterable[T]) -> Iterator[T]:
        for part in parts:
            self.check()
            yield part


NO_DEADLINE = Deadline()
