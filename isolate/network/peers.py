"""Connections between the services of a stack: a channel from one guest agent, joined to one to another."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import attrs

from ..plan.proxy_settings import PROXY_PORT
from ..shared.constants import MOST_CONNECTIONS
from ..shared.multiplexer import STDIN, Channel
from .channels import Channels
from .streams import ByteStream, ChannelStream, splice

_MOST_INCOMING = 4 * MOST_CONNECTIONS


@attrs.define
class Incoming:
    """The way into one service. `connection` gives its stream, while it runs. Use it on the reactor.

    A client's `connect` has succeeded before the host hears of it, so it cannot wait for a port to open by
    trying again. Instead, until `starting_until`, a connection to a closed port waits for its server.
    """

    connection: Callable[[], Channels | None]
    starting_until: float = 0.0
    _channels: list[Channel] = attrs.Factory(list)

    def dial(self, port: int, source: int) -> PeerStream:
        connection = self.connection()
        # Each counts until its guest agent closes it, or that could make them pile up.
        self._channels = [channel for channel in self._channels if not channel.closed]
        # Through the proxy's port, a service would have the other's way out.
        if not connection or connection.ending or port == PROXY_PORT or len(self._channels) >= _MOST_INCOMING:
            raise ConnectionRefusedError
        wait = max(0.0, self.starting_until - time.monotonic())
        channel = connection.open({"op": "dial", "port": port, "source": source, "wait": wait}, lambda: None)
        self._channels.append(channel)
        return PeerStream(connection, channel, ours=True)


@attrs.frozen
class Link:
    """One service's way to another. `source` is its number in the stack, which the other sees it by."""

    incoming: Incoming
    source: int

    def dial(self, port: int) -> PeerStream:
        return self.incoming.dial(port, self.source)

    async def relay(self, guest: ByteStream, port: int) -> None:
        """Whatever the protocol, and however long it is idle."""
        with contextlib.closing(self.dial(port)) as server:
            await splice(guest, server)


class PeerStream(ChannelStream):
    def is_quiet(self) -> bool:
        """Whether it is still open, with nothing to read."""
        lane = self._channel.lanes[self._incoming]
        return not (lane.buffer or lane.ended or self._broken or self._channel.closed)

    def close(self, *, reset: bool = False) -> None:
        is_finished = self._channel.lanes[STDIN].ending and self._channel.lanes[self._incoming].ended
        super().close(reset=reset or not is_finished)
