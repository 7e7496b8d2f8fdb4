"""`Client` and `AsyncClient`."""

from __future__ import annotations

import asyncio
import builtins
import os
import urllib.parse
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs

from ...errors import PolicyError, SnapshotError, needs_extra, printable
from ...policy import values
from ...session.calls.tools import Toolbox, Tools
from ...session.drivers.in_loop import run_async
from ...session.drivers.in_thread import run_blocking
from ...session.drivers.reactor import tool_loop
from ...session.drivers.steps import Op
from ...shared import frames
from .. import arguments as encoding
from .remote import Remote, result
from .sandbox import AsyncRemoteSandbox, RemoteSandbox

if TYPE_CHECKING:
    from .transport import Reply


@attrs.frozen(kw_only=True)
class SandboxInfo:
    """One entry of `Client.list`. `state` is "running" or "paused", and times are seconds since the epoch."""

    name: str | None
    id: str
    backend: str
    state: str
    labels: Mapping[str, str]
    created: float
    last_used: float
    expires: float | None
    idle: float | None
    policy: str | None


def _path_of(name: object) -> str:
    if not isinstance(name, str) or not name.strip(".") or "/" in name:
        raise PolicyError(f"name: {name!r} cannot name a sandbox. Write it like 'chat-42'.")
    return "/" + urllib.parse.quote(name, safe="", errors="replace")


class _Base:
    _is_async: bool
    _loop_for_tools: Callable[[], asyncio.AbstractEventLoop]

    def __init__(self, url: str | None = None, *, token: str | None = None) -> None:
        with needs_extra("client"):
            from .transport import Transport

        self._transport = Transport(url, token)

    def _remote(self, opening: Callable[[], Op[Reply]], tools: Tools | None) -> Remote:
        remote = Remote(self._transport, opening, is_async=self._is_async)
        if tools is not None:
            remote.toolbox = Toolbox(tools, 0, self._loop_for_tools)
        return remote

    def _sandbox(self, name: str | None, idle: object, labels: object, arguments: dict[str, Any]) -> Remote:
        tools, restore = arguments.pop("tools", None), arguments.pop("restore", None)
        snapshot = None if restore is None else os.path.abspath(values.path("restore", restore))
        wanted = {"arguments": encoding.encode(**arguments), "idle": idle, "labels": labels}
        method, path = ("POST", "") if name is None else ("PUT", _path_of(name))

        def create() -> Op[Reply]:
            if snapshot is None:
                return (yield from self._transport.send(method, path, wanted, is_async=self._is_async))
            try:
                if not os.path.isfile(snapshot):
                    os.stat(snapshot)
                    raise OSError(0, "It is not a regular file")
                file = open(snapshot, "rb")  # noqa: SIM115
            except OSError as error:
                raise SnapshotError(
                    printable(f"restore: {snapshot} cannot be read: {error.strerror}.")
                ) from None
            with file:
                pieces = iter(lambda: file.read(frames.MAX_DATA), b"")
                asked = {**wanted, "snapshot_name": snapshot}
                return (yield from self._transport.send(method, path, asked, pieces, is_async=self._is_async))

        return self._remote(create, tools)

    def _get(self, name: str, tools: Tools | None) -> Remote:
        path = _path_of(name)
        return self._remote(lambda: self._transport.send("GET", path, is_async=self._is_async), tools)

    def _list(self) -> Op[builtins.list[SandboxInfo]]:
        records = yield from result(self._transport.send("GET", "", is_async=self._is_async))
        return [
            SandboxInfo(**{key: record[key] for key in attrs.fields_dict(SandboxInfo)}) for record in records
        ]

    def _close(self) -> Op[None]:
        try:
            for remote in tuple(self._transport.handles):
                yield from remote.close()
        finally:
            closing = self._transport.close()
        yield from closing

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._transport}>"


class Client(_Base):
    """The sandboxes of a service, which can outlast this process. Any thread may call it.

    Args:
        url: Where `isolate serve` listens. The default is ISOLATE_URL, or else this user's own service, which
            starts on demand.
        token: The default is ISOLATE_TOKEN.
    """

    _is_async = False
    _loop_for_tools = staticmethod(tool_loop)

    def sandbox(
        self,
        name: str | None = None,
        *,
        idle: float | str | None = None,
        labels: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> RemoteSandbox:
        """The sandbox of that name, made if need be. Without a name, a new one that ends with its handle.

        Args:
            idle: Destroy it after this long without use, in seconds or as in "30m".
            labels: Your own notes, which `list` shows.
            arguments: Those of `Sandbox`; `policy` may also be the name of one of the service's. If the name
                is taken by a sandbox with other arguments, that is a `PolicyError`.
        """
        return self._opened(self._sandbox(name, idle, labels, arguments))

    def get(self, name: str, *, tools: Tools | None = None) -> RemoteSandbox:
        """An existing sandbox, by name or id, or `SandboxNotFoundError`. `tools` are for this handle."""
        return self._opened(self._get(name, tools))

    def _opened(self, remote: Remote) -> RemoteSandbox:
        run_blocking(remote.open())
        return RemoteSandbox(remote)

    def list(self) -> builtins.list[SandboxInfo]:
        """The sandboxes that this client may use."""
        return run_blocking(self._list())

    def close(self) -> None:
        """Close its handles and connections. Sandboxes that have a name live on."""
        run_blocking(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Base):
    """`Client` for asyncio: the same arguments, and the same methods, awaitable."""

    _is_async = True
    _loop_for_tools = staticmethod(asyncio.get_running_loop)

    def sandbox(
        self,
        name: str | None = None,
        *,
        idle: float | str | None = None,
        labels: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> AsyncRemoteSandbox:
        """As `Client.sandbox`. Await it, or use it in `async with`."""
        return AsyncRemoteSandbox(self._sandbox(name, idle, labels, arguments))

    def get(self, name: str, *, tools: Tools | None = None) -> AsyncRemoteSandbox:
        """As `Client.get`. Await it, or use it in `async with`."""
        return AsyncRemoteSandbox(self._get(name, tools))

    async def list(self) -> builtins.list[SandboxInfo]:
        """The sandboxes that this client may use."""
        return await run_async(self._list())

    async def close(self) -> None:
        """Close its handles and connections. Sandboxes that have a name live on."""
        await run_async(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
