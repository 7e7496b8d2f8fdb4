"""Background threads: one reads every sandbox's stream and runs their timers, and one awaits tools."""

from __future__ import annotations

import asyncio
import os
import select
import selectors
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from .steps import Op, result_of

_loops: dict[str, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()
_epolls: dict[asyncio.AbstractEventLoop, tuple[selectors.BaseSelector, select.epoll]] = {}
# Never collected in a fork: closing it would reach into the parent's epoll set.
_inherited: list[asyncio.AbstractEventLoop] = []


def reactor() -> asyncio.AbstractEventLoop:
    """The loop, started on first use. Nothing that runs on it may block."""
    return _loop_in_thread("isolate")


def tool_loop() -> asyncio.AbstractEventLoop:
    """Where the async tools of a sync sandbox run. It lasts, so a client that is bound to it stays usable."""
    return _loop_in_thread("isolate-tools")


def stack_loop() -> asyncio.AbstractEventLoop:
    """Where the services of Compose stacks are started, restarted and read from."""
    return _loop_in_thread("isolate-compose")


def _loop_in_thread(name: str) -> asyncio.AbstractEventLoop:
    with _lock:
        if name not in _loops:
            selector = selectors.DefaultSelector()
            loop = asyncio.SelectorEventLoop(selector)
            if (
                name == "isolate"
                and sys.platform == "linux"
                and isinstance(selector, selectors.EpollSelector)
            ):
                _epolls[loop] = selector, select.epoll.fromfd(os.dup(selector.fileno()))
            loop.set_debug(False)
            threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
            _loops[name] = loop
        return _loops[name]


def set_muted(loop: asyncio.AbstractEventLoop, fd: int, muted: bool) -> bool:
    """Keep input on a descriptor from waking the reactor, or let it again. Return whether that was done.

    `remove_reader` would have to wake it, which is the cost that this avoids.
    """
    if loop not in _epolls:
        return False
    selector, epoll = _epolls[loop]
    try:
        writes = selector.get_key(fd).events & selectors.EVENT_WRITE
        epoll.modify(fd, (0 if muted else select.EPOLLIN) | (select.EPOLLOUT if writes else 0))
    except (KeyError, FileNotFoundError):  # the reactor has yet to watch it
        return False
    return True


def on_reactor(work: Callable[[], Coroutine[Any, Any, None]]) -> Op[None]:
    """Have the reactor see a coroutine through. If the caller is interrupted, it still does."""
    yield from result_of(asyncio.run_coroutine_threadsafe(work(), reactor()))


def _forget() -> None:
    global _lock
    _inherited.extend(_loops.values())
    _loops.clear()
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
