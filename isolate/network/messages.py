"""HTTP/1.1 on a stream. h11 does the parsing and the framing."""

from __future__ import annotations

import asyncio
from typing import Any

import h11

from .streams import ByteStream, Rewound

_LONGEST_HEAD = 64 * 1024
# One read can hold thousands of tiny chunks. Other sandboxes get a turn after this many.
_EVENTS_PER_TURN = 16


class Peer:
    """The other end of an HTTP connection. `role` is our own."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], stream: ByteStream) -> None:
        self.http = h11.Connection(role, _LONGEST_HEAD)
        self.stream = stream
        self._events = 0

    async def receive(self) -> Any:
        self._events += 1
        if self._events % _EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        parts = [part for event in events for part in self.http.send_with_data_passthrough(event) or ()]
        if data := b"".join(parts):
            await self.stream.write(data)

    def reuse(self) -> bool:
        """Get ready for another request, if the connection can carry one."""
        if self.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.http.start_next_cycle()
        return True

    def take_over(self) -> Rewound:
        """The stream, once it has stopped being HTTP."""
        return Rewound(self.stream, self.http.trailing_data[0])
