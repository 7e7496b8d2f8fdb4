"""Running the application under uvicorn, until a signal or the service itself says to stop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence

import uvicorn
from starlette.types import ASGIApp

from ..core import decisions
from ..core.service import Service
from .app import App
from .config import Bounds
from .connections import protocol_with

_SECONDS_TO_FINISH_REPLIES = 2
_MOST_DESCRIPTORS = 2**20


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Sandboxes are paused before uvicorn learns of a signal, so that the calls in progress can end."""
        yield


def prepare_process() -> None:
    """Log to stderr, and allow the descriptors that hundreds of sandboxes take."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)sZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    assert handler.formatter
    handler.formatter.converter = time.gmtime
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    decisions.logger.setLevel(logging.INFO)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))


def server_for(app: ASGIApp, bounds: Bounds, tls: tuple[str, str] | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=protocol_with(bounds),
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH_REPLIES,
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
    )
    return _Server(config)


async def run(
    service: Service,
    app: App,
    listeners: Sequence[socket.socket],
    bounds: Bounds,
    *,
    tls: tuple[str, str] | None = None,
    on_ready: Callable[[], object],
    is_done: Callable[[], bool] = lambda: False,
    on_stop: Callable[[], object] = lambda: None,
    meanwhile: Callable[[], contextlib.AbstractAsyncContextManager[None]] = contextlib.nullcontext,
) -> None:
    """`tls` is a certificate's file and its key's. `is_done` is asked a few times a second.

    `meanwhile` begins when the service has read its state, and ends when it has drained.
    """
    server, stop = server_for(app, bounds, tls), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with service.running(), contextlib.AsyncExitStack() as until_drained:
        await until_drained.enter_async_context(meanwhile())
        serving = asyncio.create_task(server.serve(list(listeners)))
        serving.add_done_callback(lambda _: stop.set())
        on_ready()
        while not stop.is_set() and not is_done():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 0.25)
        on_stop()
        # With nothing to finish, go at once: a client that comes a moment later then starts a successor.
        for connection in () if stop.is_set() else tuple(server.server_state.connections):
            connection.shutdown()
        decisions.log("stopping", sandboxes=len(service.every()))
        await service.drain()
        await until_drained.aclose()
        server.should_exit = True
        await serving
