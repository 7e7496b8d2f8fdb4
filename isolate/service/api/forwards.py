"""Connections to a guest's port, for a client's forward. Nothing listens on the service's own host."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ...handles.sandbox import AsyncSandbox
from ...network.streams import ChannelStream, race
from ...session import ops
from ...session.drivers.in_loop import run_async
from ...session.running import RunningSandbox
from ...shared.constants import MOST_CONNECTIONS
from ...shared.multiplexer import STDIN
from ..core.refusal import Refusal
from .calls import Call, operation

T = TypeVar("T")


async def _checked(sandbox: AsyncSandbox, port: int) -> RunningSandbox:
    ops.forward.check_ports(port, 0)
    return await run_async(ops.forward.reachable(sandbox._core))


@operation("forward")
async def forward(call: Call, port: int) -> None:
    """Check that `dial` can work."""
    async with call.entry.use() as sandbox:
        await _checked(sandbox, port)


@operation("dial", flows="out")
async def dial(call: Call, port: int) -> None:
    """One TCP connection to the guest's port. After `ready`, send with `call.input`. `ended` is its FIN."""
    async with call.entry.use(stream=True) as sandbox:
        connection = (await _checked(sandbox, port)).connection
        open_now: set[object] = call.entry.live.setdefault("api.connections", set())
        if len(open_now) >= MOST_CONNECTIONS:
            raise Refusal(429, f"The sandbox has {MOST_CONNECTIONS} forwarded connections. Close some.")
        open_now.add(call)
        opened: list[ChannelStream] = []
        input_ended, writing, orderly = asyncio.Event(), asyncio.Lock(), False

        def on_reactor(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, connection.loop))

        async def connect() -> None:
            channel = connection.open({"op": "dial", "port": port}, lambda: None)
            opened.append(ChannelStream(connection, channel, ours=True))

        async def disconnect() -> None:
            for guest in opened:
                guest.close(reset=not orderly or not guest._channel.lanes[STDIN].ending)
                await guest.closed()  # it counts until then, or an agent could make channels pile up

        async def take(data: bytes) -> bool:
            async with writing:
                try:
                    if not input_ended.is_set():
                        await on_reactor(opened[0].write(data) if data else opened[0].end())
                except OSError:
                    data = b""
                if not data:
                    input_ended.set()
                return not input_ended.is_set()

        try:
            await on_reactor(connect())
            call.take_input = take
            await call.exchange.tell({"ready": True})
            while data := await on_reactor(opened[0].read()):
                await call.exchange.send_content(data)
            await call.exchange.tell({"ended": True})
            await race(input_ended.wait(), _until_broken(opened[0], connection.loop))
            orderly = input_ended.is_set()
        finally:
            on_reactor(disconnect()).add_done_callback(lambda _: open_now.discard(call))


async def _until_broken(guest: ChannelStream, loop: asyncio.AbstractEventLoop) -> None:
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(guest.broken(), loop))
