"""Warnings that point at the caller's line, however deep and in whichever thread they arise."""

from __future__ import annotations

import contextvars
import functools
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Our own package, and what merely carries a call from the caller to it.
_NOT_THE_CALLER = (__name__.partition(".")[0], "asyncio", "concurrent", "contextlib", "threading")


class _Line(NamedTuple):
    file: str
    number: int
    module: dict[str, Any]


_handed_over: contextvars.ContextVar[_Line | None] = contextvars.ContextVar("caller", default=None)
# In a service the caller is another process, so its warnings are collected here and sent to it.
collected: contextvars.ContextVar[list[Warning] | None] = contextvars.ContextVar("collected", default=None)
# Whether that caller is a client from elsewhere, who may learn nothing of this host.
is_remote = contextvars.ContextVar("is_remote", default=False)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if (sent := collected.get()) is not None:
        sent.append(category(message))
        return
    line = _callers_line()
    if line is None:
        warnings.warn(message, category, stacklevel=2)
        return
    registry = line.module.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, line.file, line.number, line.module.get("__name__"), registry)


def for_another_thread(function: Callable[[], T]) -> Callable[[], T]:
    """`function`, whose warnings will point at the line that led here."""
    context = contextvars.copy_context()
    context.run(_handed_over.set, _callers_line())
    return functools.partial(context.run, function)


def _callers_line() -> _Line | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_CALLER:
        frame = frame.f_back
    return _Line(frame.f_code.co_filename, frame.f_lineno, frame.f_globals) if frame else _handed_over.get()
