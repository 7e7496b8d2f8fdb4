"""A started sandbox: its guest, connection and watchdog, and their one common end."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from ..backends.base import Backend, Checkpoint, GuestPreparingNext, Stream
from ..describe import labels
from ..describe.start_check import StartCheck
from ..errors import BackendUnavailableError, SandboxError, UnsupportedError
from ..plan import Plan
from ..policy.network import rules_of
from ..policy.rules import Rules
from ..result import Denial
from ..shared import frames
from ..shared.messages import RenewRequest, Request, StartRequest
from .calls.connection import DIED, Connection, Ending
from .drivers.in_thread import run_blocking
from .drivers.reactor import on_reactor
from .drivers.steps import Notifier, Op, Wait, deadline_in
from .start_request import start_request

if TYPE_CHECKING:
    from ..network.listener import Listener
    from ..network.proxy import Proxy

T = TypeVar("T")

# Times the backend's reply timeout: a start takes longer than any answer, above all on a loaded machine.
_START_ALLOWANCE = 12
_LEAST_SHARE = 0.1
# Seconds for which a count of kills at the end of one call will do for the start of the next.
_JUST_NOW = 0.005


class RunningSandbox:
    """Creating one blocks until the agent has confined itself. If that fails, nothing is left.

    `original` is the sandbox that this one is a running copy of.
    """

    def __init__(self, backend: Backend, plan: Plan, original: RunningSandbox | None = None) -> None:
        self._owner = os.getpid()
        self._cleanup: ExitStack | None = None
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._destroying = False
        self._last_words = ""
        self._kills = (-math.inf, 0)
        labels.check_possible(plan.policy, backend)
        self._backend_name = backend.name
        self.proxy = _proxy_for(plan, original)
        self.listeners: set[Listener] = set()
        # Given when mounts are not live: brings back what the guest has written to them.
        self.bring_back: Callable[[], Op[None]] | None = None
        from .watchdog import Watchdog, start_early  # here, so that `import isolate` need not load ctypes

        start_early()
        with ExitStack() as cleanup:
            self.guest = backend.launch(plan, cleanup)
            self.plan = self.guest.plan or plan
            # On a share of a CPU, the agent is that much slower to answer.
            self.guest.reply_timeout /= min(1.0, max(plan.policy.limits.cpus or 1.0, _LEAST_SHARE))
            self.start_check = StartCheck(backend.name, self.plan, self.guest, cleanup)
            self._destroying = True  # until the start is through, a failure unwinds `cleanup` itself
            preamble = frames.pack(frames.RENEW) if self.guest.restored else self.guest.preamble
            self.connection = Connection(self.guest.stream, preamble, self._on_end)
            cleanup.callback(self.connection.detach)
            cleanup.callback(self._close_sockets)
            cleanup.callback(self.connection.end, Ending("The sandbox is closed."))
            setup: StartRequest | RenewRequest = start_request(
                self.plan, self.guest, self.start_check.storage
            )
            if self.guest.restored:
                setup = {"op": "renew", "env": setup["env"]}
            if self.proxy:
                self.check_loopback("secrets and network" if plan.policy.secrets else "network")
                self.proxy.attach(self.connection)
                setup["proxy"] = self.proxy.agent_setup()
            self.start_check.enforce(self._start_agent(setup, backend.name))
            self.watchdog = Watchdog(self.connection, self.guest, plan.policy.limits, cleanup)
            self._cleanup = cleanup.pop_all()
        self._destroying = False
        if self.connection.ending:
            self.destroy()

    def _start_agent(self, setup: Request, name: str) -> list[Any]:
        notifier = Notifier()
        channel = self.connection.open(setup, notifier.notify)
        if isinstance(self.guest, GuestPreparingNext):
            self.guest.prepare_next()
        reply_timeout = self.start_timeout
        run_blocking(_wait(notifier, lambda: channel.closed or self.connection.ending, reply_timeout))
        if channel.closed:
            return channel.messages
        ending = self.connection.ending
        if ending and not self.connection.was_cut:
            raise ending.kind(ending.message)
        time.sleep(0.05)  # a runtime closes the stream first, and explains after
        what = "exited" if ending else f"did not answer within {reply_timeout:g} s"
        raise BackendUnavailableError(
            f"The {name} backend's agent {what} while starting. {self.guest.last_words()}".strip(),
            "If limits.memory or limits.processes is very small, raise it. Otherwise act on the runtime's "
            "message above, or choose another backend.",
        )

    @property
    def start_timeout(self) -> float:
        return self.guest.reply_timeout * _START_ALLOWANCE

    @property
    def is_ours(self) -> bool:
        """False in a fork of the process that made it."""
        return self._owner == os.getpid()

    @property
    def rules(self) -> Rules:
        """What the sandbox may connect to now."""
        return self.proxy.gate.rules if self.proxy else rules_of(self.plan.policy.network)

    def check_loopback(self, setting: str) -> None:
        if not self.guest.has_loopback:
            raise UnsupportedError(
                f"{setting}: the {self._backend_name} backend gives the sandbox no loopback of its own to "
                "relay sockets from. Choose another backend."
            )

    def checkpoint(self) -> Checkpoint:
        """Save the running guest, which then goes on as it was, even if that fails. It blocks."""
        guest, saved = self.guest, Future[Checkpoint]()

        def at_rest() -> Stream:
            assert guest.checkpoint
            try:
                with self.watchdog.checkpointing():
                    saved.set_result(guest.checkpoint())
            except (OSError, SandboxError) as error:
                saved.set_exception(error)
            return guest.reconnect() if guest.reconnect else guest.stream

        with self._saving:
            run_blocking(
                self.connection.replace_stream(lambda: self.while_open(at_rest), guest.reply_timeout)
            )
        try:
            return saved.result()
        except OSError as error:
            raise BackendUnavailableError(
                f"The checkpoint could not be written: {error}.",
                "Free some space in the cache, or set ISOLATE_CACHE to another directory.",
            ) from None

    def denials(self) -> AbstractContextManager[list[Denial]]:
        """Collects what the proxy refuses meanwhile."""
        return self.proxy.gate.witness() if self.proxy else nullcontext([])

    def _close_sockets(self) -> None:
        for owner in (self.proxy, *self.listeners):
            if owner:
                run_blocking(on_reactor(owner.close))

    def after_call(self) -> Op[None]:
        """Bring back what the guest has written to mounts that are not live."""
        if self.bring_back and self.is_ours:
            yield from self.bring_back()

    def memory_kills(self, *, recent_will_do: bool = False) -> int:
        """How often the host's kernel or the watchdog has had a process killed for memory."""
        (then, by_kernel), now = self._kills, time.monotonic()
        if self.guest.oom_kills and not (recent_will_do and now < then + _JUST_NOW):
            by_kernel = self.guest.oom_kills()
            self._kills = (now, by_kernel)
        return by_kernel + self.watchdog.kills

    def error(self) -> SandboxError:
        """Why the sandbox can no longer be used."""
        ending = self.connection.ending
        assert ending
        return ending.kind(f"{ending.message} {self._last_words}".strip())

    def while_open(self, read: Callable[[], T]) -> T:
        """Read through the sandbox's descriptors, which meanwhile cannot be closed and reused."""
        with self._lock:
            try:
                if self._cleanup:
                    return read()
            except (FileNotFoundError, ProcessLookupError):
                self.connection.end(self.connection.explain_death() or DIED)
        raise self.error()

    def destroy(self, ending: Ending | None = None) -> None:
        """Return when nothing is left. Not for the reactor's thread."""
        if not self.is_ours:
            return
        self._destroying = True
        self.connection.end(ending or Ending("The sandbox is closed."))
        with self._lock:
            cleanup, self._cleanup = self._cleanup, None
            if cleanup:
                with cleanup:
                    self._last_words = self.guest.last_words() if self.connection.was_cut else ""

    def _on_end(self) -> None:
        if not self._destroying:
            threading.Thread(target=self.destroy, name="isolate-destroy").start()


def _proxy_for(plan: Plan, original: RunningSandbox | None) -> Proxy | None:
    if not plan.has_proxy:
        return None
    from ..network.proxy import Proxy

    return Proxy(plan, original.proxy if original else None)


def _wait(notifier: Notifier, ready: Callable[[], object], seconds: float) -> Op[None]:
    yield Wait(notifier, ready, deadline_in(seconds))
