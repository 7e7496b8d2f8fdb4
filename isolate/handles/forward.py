"""The handle of a forwarded port."""

from __future__ import annotations

from typing import Protocol, Self

from ..session.drivers.methods import awaitable, blocking
from ..session.drivers.steps import Op


class _Forwarding(Protocol):
    """The embedded sandbox's, or that of a service's client."""

    @property
    def address(self) -> tuple[str, int]: ...

    def close(self) -> Op[None]: ...


def _close(core: _Forwarding) -> Op[None]:
    """Free the port, and cut the connections through it. Calling this again does nothing."""
    return core.close()


class _Base:
    def __init__(self, core: _Forwarding) -> None:
        self._core = core

    @property
    def host(self) -> str:
        """The address on the host."""
        return self._core.address[0]

    @property
    def port(self) -> int:
        """The port on the host."""
        return self._core.address[1]

    @property
    def url(self) -> str:
        """Both together, for an HTTP server."""
        return f"http://{self.host}:{self.port}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.host}:{self.port}>"


class Forward(_Base):
    """A guest's port on the host's loopback, until this or its sandbox is closed."""

    close = blocking(_close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncForward(_Base):
    """`Forward` for asyncio."""

    close = awaitable(_close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
