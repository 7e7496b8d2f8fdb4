"""The handles of a further interpreter in a remote sandbox."""

from __future__ import annotations

import contextlib
from typing import Any, Self

from ...errors import SandboxClosedError
from ...session.drivers.methods import awaitable, blocking
from ...session.drivers.steps import Op
from ...session.ops.interpreter import Cells
from .calls import from_afar, get
from .remote import Remote


class RemoteCells:
    def __init__(self, remote: Remote, id: str, language: str) -> None:
        self.target, self.language = (remote, {"interpreter": id}), language
        self.closed = False

    @classmethod
    def start(cls, remote: Remote, arguments: dict[str, Any]) -> Op[Self]:
        id = yield from remote.call("interpreter", arguments)
        return cls(remote, id, arguments.get("language", "python"))

    def close(self) -> Op[None]:
        """End it, and stop its cells. Files and background processes stay. A second call does nothing."""
        (remote, which), self.closed = self.target, True
        with contextlib.suppress(SandboxClosedError):
            yield from remote.call("interpreter.close", which)


class _Handle:
    def __init__(self, core: RemoteCells) -> None:
        self._core = core

    def __repr__(self) -> str:
        is_open = self._core.target[0].alive and not self._core.closed
        return f"<{type(self).__name__} {self._core.language}{'' if is_open else ', closed'}>"


class RemoteInterpreter(_Handle):
    """The methods of `Interpreter`. A pause closes it."""

    run = blocking(from_afar("interpreter.run", Cells.run))
    get = blocking(get)
    reset = blocking(from_afar("interpreter.reset", Cells.reset))
    close = blocking(RemoteCells.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncRemoteInterpreter(_Handle):
    """The methods of `AsyncInterpreter`."""

    run = awaitable(from_afar("interpreter.run", Cells.run))
    get = awaitable(get)
    reset = awaitable(from_afar("interpreter.reset", Cells.reset))
    close = awaitable(RemoteCells.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
