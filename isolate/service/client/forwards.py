"""A guest's port on the client's own loopback. A connection is a streamed reply, and requests back."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
import sys

from ...errors import SandboxError
from ...network.streams import cancel
from ...session.drivers.in_loop import run_async
from ...session.drivers.reactor import on_reactor, reactor
from ...session.drivers.steps import Notify, Op
from ...shared.constants import MOST_CONNECTIONS
from ...shared.frames import MAX_DATA
from ..protocol.operations import new_call_id
from .remote import Remote

_PAUSE_AFTER_FAILURE = 0.1
_RESET = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


class Forwarding:
    """It takes over the listening socket. Its coroutines are for the reactor."""

    def __init__(self, remote: Remote, listening: socket.socket, port: int) -> None:
        self.address: tuple[str, int] = listening.getsockname()
        self._remote, self._socket, self._port = remote, listening, port
        self._loop = reactor()
        self._relays: dict[asyncio.Task[None], socket.socket] = {}
        listening.setblocking(False)
        remote.forwards.add(self.close)
        self._loop.call_soon_threadsafe(self._watch)

    def close(self) -> Op[None]:
        """Free the port, and cut the connections through it. Calling this again does nothing."""
        self._remote.forwards.discard(self.close)
        yield from on_reactor(self._close)

    async def _close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        await cancel(*self._relays)

    def _watch(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        try:
            if len(self._relays) >= MOST_CONNECTIONS:
                raise BlockingIOError
            client = self._socket.accept()[0]
        except OSError:  # the rest wait in the kernel's queue
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_PAUSE_AFTER_FAILURE, self._watch)
            return
        client.setblocking(False)
        task = self._loop.create_task(self._relay(client))
        self._relays[task] = client
        task.add_done_callback(lambda task: self._relays.pop(task).close())

    async def _relay(self, client: socket.socket) -> None:
        call, sending, orderly = new_call_id(), [], False

        def begin(_: object) -> Op[None]:
            sending.append(self._loop.create_task(self._send(client, call)))
            yield from ()

        def deliver(data: bytes) -> Op[None]:
            yield Notify(lambda data: self._loop.sock_sendall(client, data), data)

        def end(_: object) -> Op[None]:
            client.shutdown(socket.SHUT_WR)
            yield from ()

        readers = {"ready": begin, "content": deliver, "ended": end}
        try:
            with contextlib.suppress(OSError, SandboxError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                arguments = {"port": self._port}
                await run_async(
                    self._remote.call("dial", arguments, readers=readers, call=call, is_async=True)
                )
                orderly = True
        finally:
            await cancel(*sending)
            if not orderly:
                with contextlib.suppress(OSError):
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)

    async def _send(self, client: socket.socket, call: str) -> None:
        try:
            while True:
                data = await self._loop.sock_recv(client, MAX_DATA)
                wanted = await run_async(self._remote.call("call.input", {"call": call}, data, is_async=True))
                if not data or not wanted:
                    return
        except (OSError, SandboxError):
            await run_async(self._remote.cancel(call, is_async=True))
