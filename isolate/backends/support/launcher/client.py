"""The caller's handle on its fork server."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING

import attrs

from ....errors import BackendUnavailableError, preload_error, printable
from ....host import lifeline, sockets
from ....linux import namespaces, pidfds
from ....linux.cgroups import CgroupParent
from ....plan.host import python_environment
from .. import bundle
from . import CHILD_MODULES, records
from .spare import SpareRecord

if TYPE_CHECKING:
    from ..messages import NotSpawned, Preloaded, Spawned, SpawnRequest

# Generous, since a loaded or emulated machine is slow rather than broken.
SECONDS_TO_ANSWER = 120

MODULES = (
    *CHILD_MODULES,
    *(f"backends.support.launcher.{name}" for name in ("children", "priming", "server")),
    "linux.process_tree",
    "linux.disk_usage",
    *(
        f"backends.landlock.supervisor.{name}"
        for name in (
            "attributes",
            "lifecycle",
            "notify",
            "opening",
            "peers",
            "quotas",
            "settings",
            "syscalls",
        )
    ),
)


@attrs.frozen
class Child:
    """A process that waits for its orders on `setup`. The signal `ending` ends all of its sandbox."""

    pid: int
    pidfd: int
    setup: socket.socket
    ending: int
    # Of the request that it answers. Unlike a pid, it never comes round again.
    number: int

    def kill(self) -> None:
        """Return once it has gone. A PID namespace's first process goes last, and so does a supervisor."""
        pidfds.end(self.pidfd, self.ending)


class ForkServer(lifeline.Helper):
    def __init__(self, preload: tuple[str, ...], launcher: str | None = None) -> None:
        self._lock = threading.Lock()
        self._exchanges = 0
        self.spare = SpareRecord()
        self._control, theirs = sockets.pair()
        with ExitStack() as on_failure, theirs:
            on_failure.callback(self._control.close)
            with bundle.as_file(*MODULES) as code:
                super().__init__(
                    [launcher]
                    if launcher
                    else bundle.command([sys.executable], "backends.support.launcher.server:main"),
                    stdin=code,
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=python_environment(),
                    control=self._control,
                )
            on_failure.callback(self.stop)
            theirs.close()
            self._greet(preload, launcher or sys.executable)
            on_failure.pop_all()

    def _greet(self, preload: tuple[str, ...], program: str) -> None:
        assert self.process.stderr
        self._control.settimeout(SECONDS_TO_ANSWER)
        try:
            records.receive(self._control)
        except (EOFError, OSError):
            self.process.kill()
            words = printable(self.process.stderr.read().decode(errors="replace").strip()[-1000:])
            raise no_namespaces(f"the fork server ({program}) did not start: {words}") from None
        finally:
            self.process.stderr.close()
        self.cgroups = CgroupParent.find(self.process.pid)
        parents, prefix = (self.cgroups.paths, self.cgroups.prefix) if self.cgroups else ((), "")
        records.send(self._control, {"parents": parents, "prefix": prefix, "preload": preload})
        try:
            preloaded: Preloaded = records.receive(self._control)[0]
            failure = preloaded["failure"]
        except (EOFError, OSError):
            if not preload:
                raise
            self.process.kill()
            failure = f"one of {', '.join(preload)} (it crashed, or hung)"
        if failure:
            raise preload_error(failure)

    def spawn(self, flags: int, cleanup: ExitStack) -> Child:
        """A child in the new namespaces that `flags` name. With none, it is a supervisor."""
        child = self._ask({"flags": flags, "number": 0}, cleanup)
        cleanup.callback(child.kill)
        return child

    def spawn_ahead(self, cleanup: ExitStack) -> Child:
        """A child that outlasts `cleanup` as the spare with a root, if it has its orders by then."""
        return self._ask({"flags": namespaces.SANDBOX, "number": 0, "ahead": True}, cleanup)

    def take_spare(self, ticket: int, cleanup: ExitStack) -> Child:
        """`ticket` is the `number` of the child that `spawn_ahead` gave."""
        child = self._ask({"flags": namespaces.SANDBOX, "number": 0, "ticket": ticket}, cleanup)
        cleanup.callback(child.kill)
        return child

    def _ask(self, request: SpawnRequest, cleanup: ExitStack) -> Child:
        setup, theirs = sockets.pair()
        cleanup.enter_context(setup).settimeout(SECONDS_TO_ANSWER)
        with theirs, self._lock:
            # An exchange that is abandoned would leave its answer for the next. Hence the numbering.
            number = request["number"] = self._exchanges = self._exchanges + 1
            records.send(self._control, request, [theirs.fileno()])
            answer: Spawned | NotSpawned
            while True:
                answer, fds = records.receive(self._control)
                if answer["number"] == number:
                    break
                for fd in fds:
                    os.close(fd)
        if "errno" in answer:
            raise records.error_of(answer)
        child = Child(answer["pid"], fds[0], setup, answer["ending"], number)
        cleanup.callback(os.close, child.pidfd)
        return child


_servers = lifeline.Helpers[ForkServer]()


def fork_server(preload: tuple[str, ...], launcher: str | None, cleanup: ExitStack) -> ForkServer:
    """The caller's server with these modules. It stays at least until `cleanup` closes."""
    return _servers.get(lambda: ForkServer(preload, launcher), launcher or preload, cleanup)


class NamespacesForbidden(BackendUnavailableError):
    """The host's settings are the cause, rather than a passing fault."""


def no_namespaces(cause: str, *, forbidden: bool = False) -> BackendUnavailableError:
    return (NamespacesForbidden if forbidden else BackendUnavailableError)(
        f"This host did not let the sandbox set up its user namespace: {cause}.",
        "It takes Linux 5.14 or later with unprivileged user namespaces. Check the sysctls "
        "user.max_user_namespaces and kernel.unprivileged_userns_clone. On Ubuntu 24.04, have root run "
        "`isolate mac install launcher`, again after an upgrade. Inside Docker, "
        "the default seccomp profile and masked /proc forbid it. backend='landlock' needs no namespace.",
    )
