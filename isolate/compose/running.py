"""One service's life: its sandbox, its command with its log and restarts, and its health."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import posixpath
import subprocess
import time
from collections.abc import Mapping
from typing import Any, TypeVar

from ..errors import SandboxError, UnsupportedError, printable
from ..handles.sandbox import AsyncSandbox, Sandbox
from ..handles.spawned import AsyncOutput, AsyncSpawned
from ..network.channels import Channels
from ..network.peers import Incoming, Link
from ..network.streams import cancel
from ..plan import Plan
from ..plan.as_built import real_path
from ..plan.layout import is_within
from ..policy.addresses import Host
from ..session.drivers.in_loop import run_async
from ..session.running import RunningSandbox
from ..session.session import Session
from . import health
from .errors import ComposeError
from .service import Service

Handle = TypeVar("Handle", Sandbox, AsyncSandbox)

_KEPT_LOG, _QUOTED_LOG = 64 * 1024, 4000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 60.0
# A command that has run this long is restarted at once again.
_STEADY = 10.0
_TIME_TO_DRAIN = 2.0
_TIME_TO_LISTEN = 10.0


class RunningService:
    """Its coroutines are for the stacks' loop. `session` is not started yet."""

    def __init__(self, service: Service, session: Session, config: Mapping[str, Any]) -> None:
        self.service = service
        self.session = session
        self.incoming = Incoming(self._connection)
        self.started, self.healthy = asyncio.Event(), asyncio.Event()
        # The command's exit code, once it will not be restarted.
        self.life: asyncio.Task[int] | None = None
        self._sandbox = self.handle(AsyncSandbox)
        self._config = config
        self._running: RunningSandbox | None = None
        self._process: AsyncSpawned | None = None
        self._stop_wanted = asyncio.Event()
        self._log = b""

    def handle(self, kind: type[Handle]) -> Handle:
        handle = object.__new__(kind)
        handle._core = self.session
        return handle

    @property
    def log(self) -> str:
        return self._log.decode(errors="replace")

    def failure(self, problem: str) -> ComposeError:
        log = self.log.strip()[-_QUOTED_LOG:].replace("\r\n", "\n")
        ending = f"Its log ends:\n{log}" if log else "Its log is empty."
        return ComposeError(printable(f"The service {self.service.name} {problem.rstrip('.')}. {ending}"))

    def _connection(self) -> Channels | None:
        has_ended = self.life and self.life.done()
        return self._running.connection if self._running and not has_ended else None

    async def open(self, peers: Mapping[Host, Link]) -> None:
        running = self._running = await run_async(self.session.running())
        if peers and (lack := running.start_check.lack_of_plain_tcp()):
            raise UnsupportedError(f"networks: {self.service.name} cannot reach its peers, since {lack}.")
        if running.proxy:
            running.proxy.gate.peers = peers
        self.argv = self.service.command.argv(self._config)
        self.check = health.HealthCheck(**{**health.in_image(self._config), **self.service.health})
        self._stop_signal = self.service.command.signal(self._config)
        if self.argv:  # a peer's command may be quicker to start than this one
            self.incoming.starting_until = time.monotonic() + _TIME_TO_LISTEN
        for path, text in self.service.files.items():
            try:
                await self._sandbox.files.mkdir(posixpath.dirname(path), user="root")
                await self._sandbox.files.write_text(path, text, user="root")
            except OSError as error:
                raise self.failure(f"cannot be given {path}: {error.strerror}") from None

    async def start(self, *, is_job: bool) -> None:
        """Return once it is healthy, which a job need not be. Without a command, it is just a sandbox."""
        if self.argv:
            if _is_missing(self.argv[0], self.session.plan):
                raise self.failure(f"cannot run {self.argv[0][:200]!r}, since its image has no such program")
            self._process = await self._spawn()
            self.life = asyncio.create_task(self._live(self._process))
        self.started.set()
        if is_job:  # its image may be a server's, with that server's health check
            self.healthy.set()
            return
        checking = asyncio.create_task(self.check.failure(self._sandbox))
        try:
            await asyncio.wait(filter(None, (checking, self.life)), return_when=asyncio.FIRST_COMPLETED)
            if not checking.done() and self.life and self.check.test[0] != "NONE":
                raise self.failure(f"exited with {self.life.result()} before it was healthy")
            if problem := await checking:
                raise self.failure(f"never got healthy: {problem}")
        finally:
            await cancel(checking)
        if self.check.test[0] != "NONE":
            self.incoming.starting_until = 0.0
        self.healthy.set()

    async def _spawn(self) -> AsyncSpawned:
        command = self.service.command
        self.incoming.starting_until = time.monotonic() + _TIME_TO_LISTEN
        process = await self._sandbox.spawn(self.argv, pty=command.has_terminal)
        if not (command.keeps_stdin or command.has_terminal):
            await process.stdin.close()
        return process

    async def _live(self, process: AsyncSpawned) -> int:
        command, pause = self.service.command, _FIRST_PAUSE
        for restarts in itertools.count():
            began = time.monotonic()
            code = await self._follow(process)
            if restarts >= command.restarts or not (code or command.restarts_always):
                break
            pause = _FIRST_PAUSE if time.monotonic() > began + _STEADY else min(2 * pause, _LONGEST_PAUSE)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop_wanted.wait(), pause)
            if self._stop_wanted.is_set() or not self.session.alive:
                break
            process = self._process = await self._spawn()
        return code

    async def _follow(self, process: AsyncSpawned) -> int:
        """What the command started ends with it, as in a container."""
        readers = [asyncio.create_task(self._read(output)) for output in (process.stdout, process.stderr)]
        try:
            code = await process.wait()
            await process.kill()
            await asyncio.wait(readers, timeout=_TIME_TO_DRAIN)
            await process.close()
            return code
        finally:
            await cancel(*readers)

    async def _read(self, output: AsyncOutput) -> None:
        while data := await output.read1():
            self._log = (self._log + data[-_KEPT_LOG:])[-_KEPT_LOG:]

    async def stop(self, *, gracefully: bool) -> None:
        self._stop_wanted.set()
        try:
            if gracefully and self.life and self._process and not self.life.done() and self.session.alive:
                with contextlib.suppress(SandboxError):
                    await self._process.send_signal(self._stop_signal)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        await self._process.wait(self.service.command.grace)
                    await self._process.kill()
                    await asyncio.wait([self.life], timeout=2 * _TIME_TO_DRAIN)
        finally:
            await cancel(*filter(None, [self.life]))
            await self._sandbox.close()


def _is_missing(program: str, plan: Plan) -> bool:
    """Its failure would come only after the start, and with `restart` for ever. A mount may hold anything."""
    root = plan.image_root or ""
    for folder in [""] if "/" in program else plan.environment["PATH"].split(":"):
        path = real_path(root, posixpath.join(plan.policy.workdir, folder, program))
        if os.path.exists(root + path) or any(is_within(path, mount.target) for mount in plan.policy.mounts):
            return False
    return True
