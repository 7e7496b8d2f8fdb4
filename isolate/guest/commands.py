"""Jobs that are one process tree: commands, fresh scripts and file operations."""

from __future__ import annotations

import fcntl
import os
import struct

from ..shared import Violation, frames, libc, plain, processes
from ..shared.c_modules import signal
from ..shared.multiplexer import REPLY, STDERR, STDOUT, Channel
from . import debugging, files, mirror, own_terminal, script, subreaper, workload
from .job import Context, Job, outcome_of
from .loop import READ
from .pipes import Sink, Source
from .subreaper import Subreaper
from .tool_router import ToolRouter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..shared.messages import CommandRequest, Control, FileRequest, MirrorRequest, Outcome, ScriptRequest

_TIOCSCTTY, _TIOCSWINSZ = 0x540E, 0x5414
_REPORTS_FD = workload.PRIVATE_FD + 1


class Worker(Job):
    """A child of the agent with its stdio joined to the channel. On its own, it does a file operation."""

    def __init__(self, context: Context, channel: Channel) -> None:
        super().__init__(context, channel)
        self._childs_ends: list[int] = []
        try:
            self.start(self.open_stdio())
        except OSError as error:
            self.fail_to_start(error)

    def start(self, stdio: list[int]) -> None:
        private = self.open_private()
        self.begin(leader_is_new=True)
        self.leader = workload.fork(self.main, stdio, private)
        self.context.children[self.leader] = self.on_leader_exit
        self.close_childs_ends()

    def fail_to_start(self, error: OSError) -> None:
        super().fail_to_start(error)
        self.close_childs_ends()

    def close_childs_ends(self) -> None:
        while self._childs_ends:
            os.close(self._childs_ends.pop())

    def main(self) -> int:
        # Not in the agent itself: a link planted by the workload could aim a write at /proc/self/mem.
        request: FileRequest = self.channel.request
        workload.enter(self.context.setup, request["user"], "/")
        if self.context.setup.get("supervised"):
            libc.prctl(libc.PR_SET_DUMPABLE, 1)  # the supervisor reads a call's arguments from our memory
        return files.serve(request, lambda: files.carry_out(request["task"], self.context.began))

    def open_stdio(self) -> list[int]:
        stdin = self.context.null
        if self.request.get("stdin"):
            stdin, ours = os.pipe()
            self._childs_ends.append(stdin)
            self.sink = Sink(self.context.loop, ours, self.channel)
        return [stdin, self.open_output(STDOUT), self.open_output(STDERR)]

    def open_private(self) -> list[int]:
        return [self.open_output(REPLY)]

    def open_output(self, lane: int) -> int:
        ours, theirs = os.pipe()
        self._childs_ends.append(theirs)
        self.sources.append(Source(self.context.loop, ours, lane, self.channel))
        return theirs

    def adopts_orphans(self) -> bool:
        return False

    def stop(self) -> None:
        if (self.sink or "content" in self.channel.request["task"]) and not self.finished:
            # At the early end of its input it removes its drafts, and one that is past that finishes.
            if self.sink:
                self.sink.close()
            self.context.loop.call_later(self.context.setup["reply_timeout"] / 2, self._kill)
        else:
            self._kill()

    def _kill(self) -> None:
        if not self.finished:
            processes.send(self.leader, signal.SIGKILL)

    def on_leader_exit(self, status: int, usage: Any) -> None:
        self.context.loop.cancel(self._kill)
        self.finish(outcome_of(status, usage))

    def finish(self, outcome: Outcome) -> None:
        self.report(outcome)
        self.close()


class MirrorWorker(Worker):
    """Synchronises mounts. It keeps the agent's user, so that root's files in a mount are no obstacle."""

    def main(self) -> int:
        request: MirrorRequest = self.channel.request
        return files.serve(request, lambda: mirror.carry_out(request["task"]))

    def open_private(self) -> list[int]:
        return [*super().open_private(), self.context.mirror]


class Command(Worker):
    """A program or script under its subreaper, which stays for as long as any descendant does.

    That is a `Subreaper` where one will do. Otherwise it is forked for this command alone, and forks again.
    """

    request: CommandRequest | ScriptRequest

    def __init__(self, context: Context, channel: Channel) -> None:
        self._pid = 0
        self._terminal = -1
        self._reports = -1
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._subreaper: Subreaper | None = None
        self._stdio: list[int] = []
        self._subreaper_adopts = False
        self._signals: list[int] = []
        self._tool_router: ToolRouter | None = None
        super().__init__(context, channel)

    # In the children.

    def main(self) -> int:
        adopts = subreaper.adopt_orphans()
        # A handle is given out only after the exec, when a signal or a typed Ctrl-C reaches the program.
        until_exec = os.pipe() if self.request.get("follow") and self.request["op"] != "script" else None
        pid = os.fork()
        if pid == 0:
            os.close(_REPORTS_FD)
            workload.finish(self._run)
        if until_exec:
            os.close(until_exec[1])
            os.read(until_exec[0], 1)
        libc.close_all_but(_REPORTS_FD)
        _tell_agent({"pid": pid, "adopts": adopts})
        while True:
            try:
                child, status, usage = debugging.wait_for_exit(0)
            except ChildProcessError:
                return 0
            if child == pid:
                _tell_agent(outcome_of(status, usage))

    def _run(self) -> int:
        setup, request = self.context.setup, self.request
        environment = workload.enter(setup, request.get("user"), request.get("cwd"), request.get("env"))
        if request.get("only_env"):
            environment = dict(request.get("env") or {})
        if request.get("terminal"):
            fcntl.ioctl(0, _TIOCSCTTY, 0)
            own_terminal.pass_on(0)
        workload.expose(setup)
        if request["op"] == "script":
            script.hand_over(request)
            if request.get("agents_python"):
                setup = {**setup, "python": None}
            return workload.run_python(setup, environment, script.main)
        return workload.execute(request["programs"], request["arguments"], environment)

    # In the agent.

    def start(self, stdio: list[int]) -> None:
        request = self.request
        if request["op"] != "command" or not subreaper.can_start(self.context.setup, request):
            super().start(stdio)
            return
        self._subreaper = Subreaper.for_user(self.context, request.get("user"))
        self._stdio, self._subreaper_adopts = stdio, True  # until it says otherwise
        self.leader = self._subreaper.pid
        self.context.children[self.leader] = self.on_leader_exit
        try:
            self.begin(leader_is_new=False)
        except OSError:
            self._subreaper.end()
            raise
        self._subreaper.order(request, stdio, self._on_report)

    def _on_report(self, report: Any) -> None:
        assert self._subreaper
        if "pid" in report:
            self.close_childs_ends()
            self._on_started(report["pid"], report["adopts"])
            return
        its, self._subreaper = self._subreaper, None
        is_unfit = report.pop("unfit", False)
        if report.pop("left", False):
            its.leave()
        else:
            self.leader = 0  # what is beneath it from now on is another call's
            its.release(keep=not is_unfit)
        if "declined" in report:
            self._fork_after_all()
        else:
            self.finish(report)

    def _fork_after_all(self) -> None:
        self.leader, self._subreaper_adopts = 0, False
        try:
            super().start(self._stdio)
        except OSError as error:
            self.fail_to_start(error)

    def open_stdio(self) -> list[int]:
        size = self.request.get("terminal")
        if not size:
            return super().open_stdio()
        self._terminal, theirs = os.openpty()
        self._childs_ends.append(theirs)
        self._resize(*size)
        self.sources.append(Source(self.context.loop, os.dup(self._terminal), STDOUT, self.channel))
        self.sink = Sink(self.context.loop, os.dup(self._terminal), self.channel, terminal=True)
        self.channel.end(STDERR)
        return [theirs, theirs, theirs]

    def open_private(self) -> list[int]:
        self._reports, theirs = os.pipe()
        self._childs_ends.append(theirs)
        os.set_blocking(self._reports, False)
        self.context.loop.watch(self._reports, READ, self._read_reports)
        private = [*super().open_private(), theirs]
        if "tools" in self.request:
            self._tool_router = ToolRouter(self.context.loop)
            self._tool_router.connect(self.channel)
            self._childs_ends.append(self._tool_router.their_tool_socket)
            private.append(self._tool_router.their_tool_socket)
        return private

    def on_change(self) -> None:
        super().on_change()
        if self._tool_router:
            self._tool_router.deliver_answers()
        if not self.request.get("follow"):
            return
        for source in self.sources:
            if not source.open:
                self.channel.end(source.lane)
        if self.finished and (self.stopping or not any(source.open for source in self.sources)):
            self.close()

    def on_message(self, message: Control) -> None:
        if "signal" in message:
            self._signals.append(message["signal"])
            self._deliver_signals()
        elif "resize" in message:
            self._resize(*message["resize"])
            self._announce_size()
        else:
            super().on_message(message)

    def adopts_orphans(self) -> bool:
        return not self._subreaper_adopts

    def stop(self) -> None:
        # Until the subreaper has named the command, there is nothing to find; it is stopped then.
        if self._pid and not self.finished:  # later, its number may be another's
            # A group is killed in one step, which no fork outruns. The search is for those that left it.
            processes.send(-self._pid, signal.SIGKILL)
        # A `Subreaper` cannot name a child that was stopped before its exec.
        if self._subreaper or self._may_have_members():
            self.kill_members()
        if self.leader:
            processes.send(self.leader, signal.SIGCONT)

    def _may_have_members(self) -> bool:
        return bool(self._pid and (self.leader or not self._subreaper_adopts))

    def on_leader_exit(self, status: int, usage: Any) -> None:
        if self._subreaper:
            self._subreaper.read_last_reports()
            self._subreaper = None
            if self.leader in self.context.children:  # it had run nothing, and another has taken over
                return
        self.close_childs_ends()
        self._read_reports()
        self.leader = 0
        if not self.finished:
            self._subreaper_adopts = False
            self.kill_members()
            self.finish(outcome_of(status, usage))
        if self._terminal >= 0:
            self.close()  # not every kernel tells a terminal's reader that its writers have gone

    def finish(self, outcome: Outcome) -> None:
        if self.request.get("ends_children") and self._may_have_members():
            self.kill_members()
        self.report(outcome)
        self._stop_reading_reports()
        if self.request.get("follow"):
            self.on_change()
        else:
            self.close()

    def close(self) -> None:
        super().close()
        if self._tool_router:
            self._tool_router.close()
        if self._terminal >= 0:
            os.close(self._terminal)
            self._terminal = -1

    def _read_reports(self) -> None:
        if self._reports < 0:
            return
        try:
            data = os.read(self._reports, 4096)
            reports: list[Any] = [plain.decode_record(frame[3]) for frame in self._decoder.feed(data)]
        except BlockingIOError:
            return
        except Violation:
            data, reports = b"", []
        if not data:
            self._stop_reading_reports()
        for report in reports:
            if "pid" in report:
                self._on_started(report["pid"], report["adopts"])
            else:
                self.finish(report)

    def _on_started(self, pid: int, adopts: bool) -> None:
        self._pid, self._subreaper_adopts = pid, adopts
        if self.request.get("follow"):
            self.channel.send({"pid": pid})
        self._deliver_signals()
        if self.stopping:
            self.stop()

    def _stop_reading_reports(self) -> None:
        if self._reports >= 0:
            self.context.loop.unwatch(self._reports, READ)
            os.close(self._reports)
            self._reports = -1

    def _deliver_signals(self) -> None:
        while self._pid and self._signals and not self.finished:
            processes.send(self._pid, self._signals.pop(0))

    def _resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._terminal, _TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _announce_size(self) -> None:
        """gVisor sends no SIGWINCH, nor will it say who is in the foreground."""
        try:
            os.tcgetpgrp(self._terminal)
        except OSError:
            for process in self.members():
                processes.send(process.pid, signal.SIGWINCH)


def _tell_agent(report: object) -> None:
    os.write(_REPORTS_FD, frames.pack(frames.MESSAGE, payload=plain.encode(report)))
