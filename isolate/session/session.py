"""The life of one sandbox: planned when it is made, started on first use, closed once."""

from __future__ import annotations

import os
import secrets
import threading
import warnings
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from ..backends.base import WATCHDOG, Adapting, Backend, Checkpoint
from ..errors import (
    SandboxClosedError,
    UnsupportedError,
    WeakerIsolationWarning,
    explaining_shortage,
    printable,
)
from ..host import caller
from ..plan import Plan
from ..policy import Policy
from ..policy.limits import is_default
from ..policy.rules import Rules
from . import storage, templates, warm_up
from .calls.connection import Ending
from .calls.tools import Toolbox
from .changes.tracker import ChangeTracker
from .drivers.in_thread import run_blocking
from .drivers.steps import Op, OpLock, offload
from .files.transfer import copy_in
from .mirror import Mirror, SyncState
from .running import RunningSandbox

if TYPE_CHECKING:
    from ..plan.service import ServiceSetup
    from .files.restoring import Restoration


class ForkSource(NamedTuple):
    """A running sandbox at one moment, for another to start as its copy. A paused one has no `running`."""

    session: Session
    running: RunningSandbox | None
    checkpoint: Checkpoint
    mirror: list[SyncState] | None


class Session:
    # Set before the start: the snapshot or sandbox to start from, and a network narrower than the policy's.
    restore: str | RunningSandbox | None = None
    source: ForkSource | None = None
    narrowed: Rules | None = None

    def __init__(
        self,
        backend: Backend,
        policy: Policy,
        image: str | None = None,
        preload: tuple[str, ...] = (),
        service: ServiceSetup | None = None,
    ) -> None:
        self.backend = backend
        self.policy = policy
        self.service = service
        # This may be an event loop's thread, and the files may change before the start.
        self.plan = self._planned(secrets.token_hex(8), image, preload, search=False)
        self.installs = 0
        self.installing = OpLock()
        self.toolbox: Toolbox | None = None
        self.mirror: Mirror | None = None
        self._running: RunningSandbox | None = None
        self._files_to_come: Restoration | None = None
        self.tracker = ChangeTracker()
        self._closed = False
        self._starting = threading.Lock()
        self._owner: int | None = None

    @property
    def alive(self) -> bool:
        """True until it is closed or destroyed, even before its first use."""
        return not self._closed and not (self._running and self._running.connection.ending)

    @property
    def workdir(self) -> str:
        """Before the start, an image's own takes a look at the image, which may pull it."""
        if self.policy.as_built and not self.plan.built:
            with ExitStack() as cleanup:
                return self.plan.unpacked(cleanup).policy.workdir
        return str(self.plan.policy.workdir)

    def learn_workdir(self) -> Op[None]:
        """Call it before using the plan's, which may be the image's."""
        if self.policy.as_built and not self._running:
            yield from self.running()

    def running(self) -> Op[RunningSandbox]:
        """The running sandbox, started if need be."""
        if not self._claim():
            raise SandboxClosedError(
                "This sandbox belongs to the process that started it. Make a new one here."
            )
        running = self._running or (yield from offload(self._start))
        if running.connection.ending:
            yield from offload(running.destroy)
            raise SandboxClosedError(str(running.error()))
        if self.mirror:
            yield from self.mirror.before_call()
        return running

    def open(self) -> Op[None]:
        """Start for a `with` statement, which would not close it if it is interrupted on the way in."""
        try:
            running = yield from self.running()
            restoration, self._files_to_come = self._files_to_come, None
            if restoration:
                yield from self._finish_start(running, restoration)
        except BaseException:
            yield from self.close()
            raise

    def stand_by(self) -> Op[None]:
        """Start for a pool, with the interpreter waiting."""
        yield from self.open()
        try:
            yield from warm_up.start_interpreter((yield from self.running()))
        except BaseException:
            yield from self.close()
            raise

    def begin_lifetime(self) -> None:
        """Time spent waiting in a pool does not count towards `limits.lifetime`."""
        if self._running and self.plan.policy.limits.lifetime:
            self._running.watchdog.begin_lifetime()

    def close(self) -> Op[None]:
        """Destroy the sandbox and all in it. Calling this again does nothing."""
        self._closed = True
        try:
            if self._running:
                yield from self._running.after_call()
        finally:
            yield from offload(self._destroy)

    def _claim(self) -> bool:
        """Ask before taking `_starting`: a fork of the owner may have inherited that locked."""
        self._owner = self._owner or os.getpid()
        return self._owner == os.getpid()

    def _start(self) -> RunningSandbox:
        with self._starting:
            if self._closed:
                raise SandboxClosedError("The sandbox is closed.")
            if self._running is None:
                with explaining_shortage(), ExitStack() as cleanup:
                    if self.policy.mounts and not self.source:
                        self._search_mounts()
                    self.plan = storage.possible_plan(self.backend, self.plan)
                    restoration = self._open_snapshot(cleanup)
                    source, self.source = self.source, None
                    if source:
                        running = RunningSandbox(source.checkpoint, self.plan, source.running)
                    else:
                        running = RunningSandbox(templates.starting_point(self.backend, self.plan), self.plan)
                    try:
                        self._prepare(running, restoration, source)
                    except BaseException:
                        running.destroy()
                        raise
                # The backend has completed the plan, with what only an unpacked image can tell.
                self._running, self.plan = running, running.plan
                self._finalizer = weakref.finalize(self, _on_collected, running, self.plan.id)
                self._finalizer.atexit = False
            return self._running

    def _planned(self, id: str, image: str | None, preload: tuple[str, ...], *, search: bool) -> Plan:
        if self.policy.gpus and not getattr(self.backend, "passes_gpus", False):
            raise UnsupportedError(
                f"gpus: the {self.backend.name} backend cannot pass a GPU in. Use gvisor, or one that shares "
                "the host's kernel."
            )
        plan = Plan.of(id, self.policy, image, preload, search=search, service=self.service)
        return self.backend.adapt(plan) if isinstance(self.backend, Adapting) else plan

    def _search_mounts(self) -> None:
        self.plan = self._planned(self.plan.id, self.plan.image, self.plan.preload, search=True)
        # These name the host's files, so a server keeps them for its own log.
        warn = warnings.warn if caller.is_remote.get() else caller.warn
        for grant in self.plan.grants:
            for doubt in grant.doubts:
                warn(printable(doubt))

    def _open_snapshot(self, cleanup: ExitStack) -> Restoration | None:
        if self.restore is None:
            return None
        from .files.forking import FromSandbox
        from .files.restoring import FromFile

        plan = self.plan.unpacked(cleanup) if self.policy.as_built else self.plan
        if isinstance(self.restore, RunningSandbox):
            return FromSandbox(self.restore, plan)
        return FromFile(self.restore, plan, cleanup)

    def _prepare(
        self, running: RunningSandbox, restoration: Restoration | None, source: ForkSource | None
    ) -> None:
        self._check_mechanisms(running)
        if running.proxy and self.narrowed:
            running.proxy.gate.rules = running.rules.narrowed(self.narrowed)
        if running.guest.mirror_size is not None:
            self.mirror = Mirror(running)
            running.bring_back = self.mirror.after_call
        if source:
            self._inherit_from(running, source)
            return
        if running.plan.reaches_host:
            from .files.locks import warn_of_databases

            is_live = running.guest.wall.kernel == "shared" and not self.mirror
            warn_of_databases(running.plan, shares_locks=is_live)
        if self.mirror:
            self.mirror.fill()
        run_blocking(copy_in(running, restoration.replaced if restoration else ()))
        # The agent itself may import these, so they must not find a snapshot's files.
        run_blocking(warm_up.preload(running))
        if isinstance(self.restore, RunningSandbox):
            # Left to `open`: a start cannot be cancelled, and the original's code can hold its files back.
            self._files_to_come = restoration
        else:
            run_blocking(self._finish_start(running, restoration))

    def _finish_start(self, running: RunningSandbox, restoration: Restoration | None) -> Op[None]:
        if restoration:
            yield from restoration.carry_out(running)
            self.installs += restoration.has_packages
        yield from self.tracker.begin(running, restored=restoration is not None)

    def _inherit_from(self, running: RunningSandbox, source: ForkSource) -> None:
        """The guest has its files and modules already. Only the host's knowledge of them is new."""
        if self.mirror and source.mirror:
            self.mirror.inherit(source.mirror)
        self.installs = source.session.installs
        self.tracker = source.session.tracker

    def _destroy(self) -> None:
        if not self._claim():
            return
        with self._starting:
            if self._running:
                self._finalizer.detach()
                self._running.destroy()
                self.tracker.last_marks.pop(self.plan.id, None)

    def _check_mechanisms(self, running: RunningSandbox) -> None:
        storage.check_io_limits(self.backend, running.plan, running.guest)
        watched = []
        for name in ("memory", "cpus", "processes", "disk"):
            limit, mechanism = getattr(self.plan.policy.limits, name), running.guest.mechanisms.get(name)
            if limit is not None and mechanism is None:
                raise UnsupportedError(
                    f"limits.{name}: the {self.backend.name} backend cannot hold this limit."
                )
            if limit is not None and mechanism == WATCHDOG and not is_default(limit):
                watched.append(f"limits.{name}")
        if watched:
            self._warn_of_watchdog(watched)

    def _warn_of_watchdog(self, limits: list[str]) -> None:
        remedy = "run under systemd or name a delegated cgroup in ISOLATE_CGROUP"
        if "limits.disk" in limits:
            remedy = "choose 'gvisor' or 'firecracker'" + (f", and {remedy}" if len(limits) > 1 else "")
        caller.warn(
            f"No cgroup or file system holds {' and '.join(limits)} here, so a watchdog does, by polling, "
            f"and the code can briefly exceed it. For a hard limit, {remedy}.",
            WeakerIsolationWarning,
        )


def _on_collected(running: RunningSandbox, id: str) -> None:
    if running.is_ours and not running.connection.ending:
        # The collector may run in any thread, at any point, so the work is handed to the reactor.
        running.connection.loop.call_soon_threadsafe(running.connection.end, Ending("The sandbox is closed."))
        warnings.warn(f"Sandbox {id} was never closed.", ResourceWarning, stacklevel=1)
