"""A stack's life: its images, then its sandboxes, then its commands in their order, and one common end."""

from __future__ import annotations

import asyncio
import os
import subprocess
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, TypeVar

import attrs

from .. import images
from ..builder.options import canonical
from ..errors import SandboxClosedError, SandboxError, explaining_shortage, suggest
from ..host import caller
from ..images.resolution import resolve_whole
from ..network.peers import Link
from ..network.streams import cancel, race
from ..plan.as_built import real_path
from ..policy.policy import has_default_workdir
from ..session.drivers.in_loop import run_async
from ..session.drivers.reactor import stack_loop
from ..session.drivers.steps import Op, offload, result_of
from ..session.session import Session
from . import resources
from .errors import ComposeError
from .images import Build, Pull
from .project import Project
from .running import RunningService
from .service import COMPLETED, HEALTHY, Dependency, Service
from .volumes import Volumes, target_in

T = TypeVar("T")


class Stack:
    """Any thread may use its operations. The work is done on the stacks' loop, in the coroutines."""

    def __init__(self, project: Project, start_timeout: float | None, progress: Mapping[str, Any]) -> None:
        self.project = project
        self._start_timeout = start_timeout
        self._progress = progress
        self._services: dict[str, RunningService] = {}
        self._cleanup = ExitStack()
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._opening: Future[None] | None = None
        self._closing: Future[None] | None = None
        self._coming_up: asyncio.Task[Any] | None = None
        self._is_up = False

    def check_name(self, name: str) -> None:
        if name not in self.project.services:
            raise KeyError(f"There is no service {name!r}. {suggest(name, self.project.services)}")

    def service(self, name: str) -> RunningService:
        self.check_name(name)
        if name not in self._services:
            raise ComposeError("The stack has not been started. Enter it first, in a `with` statement.")
        return self._services[name]

    def open(self) -> Op[None]:
        with self._lock:
            if self._closing:
                raise SandboxClosedError("The stack is closed. Make a new one.")
            self._opening = self._opening or _submit(self._come_up)
        try:
            yield from result_of(self._opening)
        except BaseException:
            yield from self.close()
            raise

    def close(self) -> Op[None]:
        if self._owner == os.getpid():
            with self._lock:
                self._closing = self._closing or _submit(self._go_down)
            yield from result_of(self._closing)

    def stop(self, name: str) -> Op[None]:
        service = self.service(name)
        yield from result_of(_submit(lambda: service.stop(gracefully=True)))

    def wait(self, name: str, timeout: float | None = None) -> Op[int]:
        service = self.service(name)

        async def exit_code() -> int:
            if not service.life:
                raise ComposeError(f"The service {name} has no command to wait for.")
            if not (await asyncio.wait([service.life], timeout=timeout))[0]:
                raise subprocess.TimeoutExpired(service.argv, timeout or 0)
            if service.life.cancelled():
                raise SandboxClosedError(f"The service {name} was stopped.")
            return service.life.result()

        return (yield from result_of(_submit(exit_code)))

    async def _come_up(self) -> None:
        self._coming_up = asyncio.current_task()
        references = await self._images()
        volumes = Volumes(self.project.services.values(), self._cleanup)
        await run_async(offload(lambda: self._plan(references, volumes)))
        await _all(self._open(service, number) for number, service in enumerate(self._services.values(), 1))
        try:
            async with asyncio.timeout(self._start_timeout):
                await _all(map(self._start, self._services.values()))
        except TimeoutError:
            raise self._lateness() from None
        for service in self._services.values():
            if service.life and service.life.done() and service.life.result():
                raise service.failure(f"exited with {service.life.result()}")
        self._is_up = True

    async def _images(self) -> dict[str, str]:
        services, references = self.project.services.values(), {}
        built = {
            canonical(s.source.name): s for s in services if isinstance(s.source, Build) and s.source.name
        }
        # A name that the file builds means that build, here and nowhere else.
        makers = {
            s.name: built.get(canonical(s.source.reference), s) if isinstance(s.source, Pull) else s
            for s in services
        }

        async def obtain(service: Service) -> None:
            granted = service.grant.policy
            limits = resources.for_builds(granted.limits)
            options = {
                "backend": service.backend,
                "network": granted.network,
                "limits": limits,
                **self._progress,
            }
            reference = await service.source.obtain(options)
            await run_async(offload(lambda: resolve_whole(reference, self._cleanup)))
            references[service.name] = reference

        await _all(obtain(service) for service in services if makers[service.name] is service)
        return {name: references[maker.name] for name, maker in makers.items()}

    def _plan(self, references: Mapping[str, str], volumes: Volumes) -> None:
        """No service has run yet, so none can have put a link in the way of another's mounts."""
        for name, service in self.project.services.items():
            image = images.resolve(references[name], self._cleanup)
            try:
                mounts, directories = volumes.prepare(service, image)
            except OSError as error:
                raise ComposeError(f"volumes: cannot make those of the service {name}: {error}.") from error
            root, policy = str(image.root), attrs.evolve(service.policy, mounts=mounts)
            if not has_default_workdir(policy):
                policy = attrs.evolve(policy, workdir=real_path(root, policy.workdir))
            emptied = tuple(target_in(root, path) for path in service.setup.emptied)
            setup = attrs.evolve(service.setup, directories=tuple(directories), emptied=emptied)
            with explaining_shortage():
                session = Session(service.backend, policy, references[name], service=setup)
            self._services[name] = RunningService(service, session, images.config_of(references[name]))

    async def _open(self, running: RunningService, number: int) -> None:
        peers = running.service.peers.items()
        try:
            await running.open({alias: Link(self._services[name].incoming, number) for alias, name in peers})
        except SandboxError as error:
            error.add_note(f"This was the service {running.service.name}.")
            raise

    async def _start(self, running: RunningService) -> None:
        for dependency in running.service.dependencies:
            await self._wait_for(dependency, running.service.name)
        needs = (need for service in self.project.services.values() for need in service.dependencies)
        conditions = {need.condition for need in needs if need.name == running.service.name}
        try:
            await running.start(is_job=COMPLETED in conditions and HEALTHY not in conditions)
        except SandboxClosedError as error:
            raise running.failure(f"ended before it was up: {error}") from None

    async def _wait_for(self, dependency: Dependency, waiter: str) -> None:
        other = self._services[dependency.name]
        if dependency.condition == HEALTHY and other.check.test[0] == "NONE":
            raise ComposeError(
                f"{dependency.node.place}: depends_on: {waiter} waits for {dependency.name} to be healthy, "
                "but neither the file nor the image has a health check for it. Add a `healthcheck`."
            )
        await (other.healthy if dependency.condition == HEALTHY else other.started).wait()
        if dependency.condition == COMPLETED and other.life and (code := await asyncio.shield(other.life)):
            raise other.failure(f"exited with {code}, and {waiter} needs it to succeed")

    def _lateness(self) -> ComposeError:
        """Name one that the rest are waiting for."""
        begun = [service for service in self._services.values() if service.started.is_set()]
        unstarted = (each.service for each in self._services.values() if each not in begun)
        awaited = {d.name for service in unstarted for d in service.dependencies if d.condition == COMPLETED}
        late = f"within the start_timeout of {self._start_timeout:g} s"
        for service in begun:
            if not service.healthy.is_set():
                return service.failure(f"did not get healthy {late}")
            if service.service.name in awaited and service.life and not service.life.done():
                return service.failure(f"did not finish {late}")
        return ComposeError(f"The services did not start {late}. Raise it.")

    async def _go_down(self) -> None:
        await cancel(*filter(None, [self._coming_up]))
        stops: dict[str, asyncio.Task[None]] = {}

        async def stop(running: RunningService) -> None:
            name = running.service.name
            users = [
                s.name for s in self.project.services.values() if name in (d.name for d in s.dependencies)
            ]
            if self._is_up and users:
                await asyncio.wait([stops[user] for user in users])
            await running.stop(gracefully=self._is_up)

        stops |= {name: asyncio.create_task(stop(service)) for name, service in self._services.items()}
        await asyncio.gather(*stops.values(), return_exceptions=True)
        await run_async(offload(self._cleanup.close))
        for task in stops.values():
            task.result()


def _submit(work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
    """The task inherits this context, so that its warnings point at the caller."""
    return caller.for_another_thread(lambda: asyncio.run_coroutine_threadsafe(work(), stack_loop()))()


async def _all(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure cancels the rest."""
    await race(*works, until=asyncio.FIRST_EXCEPTION)
