"""A subreaper that starts one command after another, so that a command costs no fork of Python.

It becomes one user for good, and takes on the workload's limits, which its commands inherit through
`posix_spawn`. It is used again only while it has no descendant: all that is beneath it is of one call.
Whatever it cannot start it declines, and `commands.Command` forks for that, which also words the error.
"""

from __future__ import annotations

import errno
import marshal
import os
import resource
import select
import struct

from ..shared import libc, plain, processes
from ..shared.c_modules import signal, socket
from . import debugging, oom_score, workload
from .job import outcome_of, peak_memory
from .loop import READ
from .posix_spawn import Spawner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..shared.messages import CommandRequest, StartRequest
    from .job import Context

_LARGEST_ORDER = 128 * 1024
_LARGEST_REPORT = 4096
_MOST_EXTRA_MEMORY = 32 * 1024 * 1024
_KINDS_OF_LIMIT = range(15)  # musl before 1.2 lacks the last, which is for real-time scheduling
_STDIO = struct.Struct("3i")


def can_start(setup: StartRequest, request: CommandRequest) -> bool:
    """These need a step between the fork and the exec, for which `posix_spawn` has no place."""
    return not (request.get("terminal") or setup["debug"] or setup["workload_seccomp"])


def adopt_orphans() -> bool:
    """Make this process a subreaper, if the kernel has them."""
    libc.prctl(libc.PR_SET_NAME, b"isolate-subreaper")
    try:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    except OSError:  # gVisor before 2023
        return False
    return True


class Subreaper:
    """The agent's end of one."""

    _idle: Subreaper | None = None

    @classmethod
    def for_user(cls, context: Context, user: str | None) -> Subreaper:
        idle, cls._idle = cls._idle, None
        if idle and idle._made_for == (user, context.setup["env"]):
            processes.send(idle.pid, signal.SIGCONT)  # the code may have stopped it
            return idle
        if idle:
            idle.end()  # also since `usermod` refuses an account that has a process
        return cls(context, user)

    def __init__(self, context: Context, user: str | None) -> None:
        self._context = context
        self._made_for = user, context.setup["env"]
        self._other_uid: int | None = None
        # Its end stays open here too, which shows whether it died before it took an order.
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._is_open = True
        self._on_report: Callable[[Any], None] | None = None
        stdio, private = [context.null] * 3, [self._theirs.fileno()]
        try:
            if context.children:  # or there is nobody to die in the agent's place
                oom_score.make_room()
            self.pid = oom_score.raised_for(
                lambda: workload.fork(lambda: _Server(context, user).serve(), stdio, private)
            )
        except OSError:
            self._close()
            raise
        context.children[self.pid] = self._on_exit
        context.loop.watch(self._ours.fileno(), READ, self._read_report)

    def order(self, request: CommandRequest, stdio: list[int], on_report: Callable[[Any], None]) -> None:
        """It reports `pid` and then the outcome, with `left` if descendants live on.

        Or it reports `declined`. Either comes with `unfit` if it is not to get another command.
        """
        self._on_report = on_report
        order = marshal.dumps(request)  # type: ignore[arg-type]
        try:
            if len(order) <= _LARGEST_ORDER:
                if self._other_uid is not None:
                    workload.give_streams(stdio, self._other_uid)
                self._ours.sendmsg([order], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _STDIO.pack(*stdio))])
                return
        except OSError:  # the socket's buffer is smaller, or the code has too many descriptors in flight
            pass
        on_report({"declined": True})

    def read_last_reports(self) -> None:
        """It has died. If that was before it took its order, then that is as good as declined."""
        while self._is_open and self._on_report and _is_readable(self._ours, 0):
            self._read_report()
        if self._is_open and self._on_report and _is_readable(self._theirs, 0):
            self._on_report({"declined": True})
        self._close()

    def _read_report(self) -> None:
        try:
            report = plain.decode_record(self._ours.recv(_LARGEST_REPORT))
        except BlockingIOError:
            return
        if "uid" in report:
            self._other_uid = report["uid"]
        elif self._on_report:
            self._on_report(report)

    def release(self, *, keep: bool) -> None:
        """Its command is over, and has left nothing. One is kept, as each counts as a process."""
        self._on_report = None
        if self.pid not in self._context.children:
            return
        self._context.children[self.pid] = self._on_exit
        if Subreaper._idle or not keep:
            self.end()
        else:
            Subreaper._idle = self

    def leave(self) -> None:
        """It stays with what its command left, and exits after that."""
        self._close()

    def end(self) -> None:
        self._close()
        processes.send(self.pid, signal.SIGKILL)

    def _on_exit(self, status: int, usage: Any) -> None:
        if Subreaper._idle is self:
            Subreaper._idle = None
        self._close()

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._context.loop.unwatch(self._ours.fileno(), READ)
            self._ours.close()
            self._theirs.close()


def _is_readable(connection: socket.socket, milliseconds: int | None) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(milliseconds))


class _Server:
    """The subreaper itself. It is never dumpable, so the code cannot open its memory or its socket."""

    def __init__(self, context: Context, user: str | None) -> None:
        self._setup, self._user = context.setup, user
        # Forked while the agent held a large request, it would keep that, and add it to each command's peak.
        self._is_bloated = peak_memory() > context.usual_memory + _MOST_EXTRA_MEMORY
        self._agent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, workload.PRIVATE_FD)
        self._adopts = adopt_orphans()
        self._spawner = Spawner()
        self._as_new: object = None
        self._environment: dict[str, str] | None = None

    def serve(self) -> int:
        libc.close_all_but(workload.PRIVATE_FD)
        while True:
            # Once it is killed it must take no order, which a receive that was already waiting still could.
            _is_readable(self._agent, None)
            order, rights, _, _ = self._agent.recvmsg(_LARGEST_ORDER, socket.CMSG_SPACE(_STDIO.size))
            # Descriptors arrive under the lowest free numbers, which are those that the command needs.
            if not (rights and rights[0][2] == _STDIO.pack(0, 1, 2) and self._is_as_new()):
                self._tell({"declined": True, "unfit": True})
                return 0
            pid = self._start(marshal.loads(order))
            for fd in (0, 1, 2):
                os.close(fd)
            os.chdir("/")
            if not pid:
                self._tell({"declined": True, "unfit": self._is_bloated})
                continue
            self._tell({"pid": pid, "adopts": self._adopts})
            if self._see_through(pid):
                return 0

    def _is_as_new(self) -> bool:
        """The first order makes it its user. Since then, the code may have changed that account, or us."""
        try:
            account = workload.account(self._setup, self._user)
            if self._environment is None:
                agents_uid = os.getuid()
                self._environment = workload.enter(self._setup, self._user, "/")
                workload.keep_to_cores(self._setup)
                if os.getuid() != agents_uid:
                    self._tell({"uid": os.getuid()})
            now = account and vars(account), _inherited()
        except (workload.Refused, OSError, ValueError):
            return False
        self._as_new = self._as_new or now
        return now == self._as_new

    def _start(self, request: CommandRequest) -> int:
        """The command's pid, or 0 if nothing has been run."""
        assert self._environment is not None
        environment = {**({} if request.get("only_env") else self._environment), **(request.get("env") or {})}
        try:
            os.chdir(os.path.join(self._setup["workdir"], request.get("cwd") or ""))
            for program, path in workload.candidates(request["programs"], environment):
                if os.access(path, os.X_OK):
                    return self._spawner.spawn(path, [program, *request["arguments"]], environment)
        except (OSError, ValueError):
            pass
        return 0

    def _see_through(self, pid: int) -> bool:
        """Report the command's end. Return whether it left descendants, but only once they have gone."""
        child = 0
        while child != pid:
            child, status, usage = debugging.wait_for_exit(0)
        left = _reap(os.WNOHANG)
        self._tell({**outcome_of(status, usage), "left": left, "unfit": self._is_bloated})
        if left:
            _reap(0)
        return left

    def _tell(self, report: object) -> None:
        self._agent.send(plain.encode(report))


def _inherited() -> object:
    """What a command would get from us, and any process of the same user can set, as with `renice`."""
    scheduling = os.getpriority(os.PRIO_PROCESS, 0), _scheduler(), os.sched_getaffinity(0)
    return scheduling, list(map(resource.getrlimit, _KINDS_OF_LIMIT))


def _scheduler() -> int | None:
    try:
        return os.sched_getscheduler(0)
    except OSError as error:
        if error.errno != errno.ENOSYS:  # musl's always fails so
            raise
        return None


def _reap(options: int) -> bool:
    """Return whether any child is left."""
    try:
        while debugging.wait_for_exit(options)[0]:
            pass
    except ChildProcessError:
        return False
    return True
