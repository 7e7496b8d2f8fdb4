"""What the proxy and the forwards need of the connection to a guest agent."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ..shared.messages import Request
from ..shared.multiplexer import Channel


class Channels(Protocol):
    """The session's `Connection`, which documents each member."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    @property
    def ending(self) -> object: ...

    def open(self, request: Request, on_change: Callable[[], None]) -> Channel: ...

    def accept(self, op: str, acceptor: Callable[[Channel], None], most: int) -> None: ...

    def held(self) -> AbstractContextManager[object]: ...

    def flush(self) -> None: ...
