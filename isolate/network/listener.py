"""A port on the host's loopback whose connections go to a port in the guest."""

from __future__ import annotations

import asyncio
import contextlib
import socket

from ..shared.constants import MOST_CONNECTIONS
from ..shared.multiplexer import STDIN
from .channels import Channels
from .streams import ChannelStream, SocketStream, cancel, splice

_PAUSE_AFTER_FAILURE = 0.1


class Listener:
    """It takes over the listening socket. Its coroutines are for the reactor."""

    def __init__(self, connection: Channels, listening: socket.socket, guest_port: int) -> None:
        self._connection = connection
        self._socket = listening
        self._guest_port = guest_port
        self._relays: dict[asyncio.Task[None], socket.socket] = {}
        self._closed = False
        listening.setblocking(False)
        connection.loop.call_soon_threadsafe(self._watch)

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._connection.loop.remove_reader(self._socket)
            self._socket.close()
        await cancel(*self._relays)

    def _watch(self) -> None:
        if not self._closed:
            self._connection.loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        loop = self._connection.loop
        if len(self._relays) >= MOST_CONNECTIONS:
            loop.remove_reader(self._socket)  # the rest wait in the kernel's queue
            return
        try:
            client = self._socket.accept()[0]
        except OSError:  # out of descriptors, most likely
            loop.remove_reader(self._socket)
            loop.call_later(_PAUSE_AFTER_FAILURE, self._watch)
            return
        task = loop.create_task(self._relay(SocketStream(client)))
        self._relays[task] = client
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._relays.pop(task).close()  # a task that is cancelled before its first step runs none of its code
        self._watch()

    async def _relay(self, client: SocketStream) -> None:
        channel = self._connection.open({"op": "dial", "port": self._guest_port}, lambda: None)
        guest = ChannelStream(self._connection, channel, ours=True)
        orderly = False
        try:
            with contextlib.suppress(OSError):
                await splice(client, guest)
                orderly = True
        finally:
            client.close(reset=not orderly)
            guest.close(reset=not orderly or not channel.lanes[STDIN].ending)
        await guest.closed()  # it counts until then, or an agent could make channels pile up
