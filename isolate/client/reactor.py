"""The one background thread that reads every sandbox's stream and runs their timers."""

from __future__ import annotations

import asyncio
import os
import threading

_loop: asyncio.AbstractEventLoop | None = None
_lock = threading.Lock()
# Never collected in a fork: closing it would reach into the parent's epoll set.
_inherited: list[asyncio.AbstractEventLoop | None] = []


def reactor() -> asyncio.AbstractEventLoop:
    """The loop, started on first use. Nothing that runs on it may block."""
    global _loop
    with _lock:
        if _loop is None:
            loop = asyncio.SelectorEventLoop()
            loop.set_debug(False)
            threading.Thread(target=loop.run_forever, name="isolate", daemon=True).start()
            _loop = loop
        return _loop


def _forget() -> None:
    global _loop, _lock
    _inherited.append(_loop)
    _loop, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
