"""The local service: on a Unix socket that only its owner can open, for as long as it has work."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import time
from contextlib import ExitStack

from ...errors import SandboxError, needs_extra
from ...host.locks import lock
from .. import local

_SECONDS_TO_LINGER = 10.0
# The client is the owner, who may be in a debugger.
_SECONDS_TO_STALL = 86400.0


def main() -> None:
    """The first process leaves with 0 as soon as its child listens."""
    ready, tell = os.pipe()
    if os.fork():
        os.close(tell)
        os._exit(0 if os.read(ready, 1) else 1)
    os.close(ready)
    try:
        _serve(tell)
    except (SandboxError, ImportError) as error:
        sys.exit(str(error))


def _serve(tell: int) -> None:
    with needs_extra("server"):
        from . import running
        from .app import App
    from ..core.callers import LOCAL
    from ..core.service import Service
    from ..core.store import Store
    from .config import Bounds, Config

    running.prepare_process()
    folder, config = local.directory(), Config(bounds=Bounds(stall=_SECONDS_TO_STALL))
    linger = float(os.environ.get("_ISOLATE_LINGER") or _SECONDS_TO_LINGER)  # private, for tests
    path = folder / local.SOCKET
    with ExitStack() as cleanup:
        lock(str(folder / "serving"), cleanup, exclusive=True)  # a predecessor may still be leaving
        path.unlink(missing_ok=True)
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(local.address_in(folder))
        path.chmod(0o600)
        service = Service(Store(folder), ceilings=config.ceilings)
        app = App(service, LOCAL, hosts=None, bounds=config.bounds)

        def on_ready() -> None:
            listener.listen(socket.SOMAXCONN)
            os.write(tell, b"!")
            os.close(tell)

        def is_done() -> bool:
            """What is paused needs no process. Nor does anything, once the cache has been removed."""
            is_busy = app.metrics.in_flight or service.holding().memory
            return not path.exists() or (not is_busy and time.monotonic() > app.last_request + linger)

        asyncio.run(
            running.run(
                service,
                app,
                [listener],
                config.bounds,
                on_ready=on_ready,
                is_done=is_done,
                on_stop=lambda: path.unlink(missing_ok=True),
            )
        )
