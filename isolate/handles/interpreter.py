"""The handles of a further interpreter."""

from __future__ import annotations

from typing import Self

from ..session.drivers.methods import awaitable, blocking
from ..session.ops.interpreter import Cells
from ..session.session import Session


class _Handle:
    def __init__(self, session: Session, core: Cells) -> None:
        self._session = session
        self._core = core

    def __repr__(self) -> str:
        is_open = self._session.alive and not self._core.closed
        return f"<{type(self).__name__} {self._core.language}{'' if is_open else ', closed'}>"


class Interpreter(_Handle):
    """What `Sandbox.interpreter` returns. Any thread may call it, and its cells run one at a time."""

    run = blocking(Cells.run)
    get = blocking(Cells.get)
    reset = blocking(Cells.reset)
    close = blocking(Cells.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncInterpreter(_Handle):
    """What `AsyncSandbox.interpreter` returns: the methods of `Interpreter`, awaitable."""

    run = awaitable(Cells.run)
    get = awaitable(Cells.get)
    reset = awaitable(Cells.reset)
    close = awaitable(Cells.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
