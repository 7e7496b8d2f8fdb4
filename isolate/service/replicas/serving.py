"""Running a service as a replica: its router, and a second port that only the other replicas can use."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from functools import partial

from starlette.types import Receive, Scope, Send

from ...network.streams import cancel
from ..core.service import Service
from ..server import running
from ..server.app import App
from ..server.config import Config
from .replica import Replica
from .routing import FROM_REPLICA, Router


async def run(
    replica: Replica,
    service: Service,
    app: App,
    listener: socket.socket,
    config: Config,
    *,
    listen: Callable[[int], socket.socket],
    tls: tuple[str, str] | None,
    on_ready: Callable[[], object],
) -> None:
    async def for_replicas(scope: Scope, receive: Receive, send: Send) -> None:
        scope[FROM_REPLICA] = True
        await app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def answering_replicas() -> AsyncIterator[None]:
        """Not before the service has read its state, or it would deny having what is paused."""
        await replica.handover.drop_those_given()
        server = running.server_for(for_replicas, config.bounds, None)
        server.config.load()
        server.config.ssl = replica.tls
        with listen(replica.pods.port) as port:
            serving = asyncio.create_task(server.serve([port]))
            sweeping = asyncio.create_task(replica.leases.sweep())
            try:
                yield
                await replica.handover.give_if_scaled_away()
            finally:
                await cancel(sweeping)
                server.should_exit = True
                await serving

    async with replica.joined(service):
        app.wrap(partial(Router, replica, service, config.callers))
        await running.run(
            service, app, [listener], config.bounds, tls=tls, on_ready=on_ready, meanwhile=answering_replicas
        )
