"""The agent's main loop: takes requests from the host, and starts a job for each."""

from __future__ import annotations

import os
import sys

from ..shared import frames, libc, processes
from ..shared.c_modules import signal
from ..shared.constants import SPARE_PROCESSES
from ..shared.multiplexer import WINDOW, Channel, Multiplexer
from . import confine, debugging, evaluate, preload, renames, workload
from .cells import Interpreters
from .commands import Command, MirrorWorker
from .egress import ProxyListener
from .file_workers import FileWorkers
from .job import Context, peak_memory
from .loop import READ, WRITE, Loop
from .redirect import Redirect
from .relay import forward

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..shared.messages import Control, PreloadRequest, RenewRequest, StartRequest


class Agent:
    """`connect` returns descriptors to read and write. It is called again if a paused stream is cut."""

    def __init__(self, connect: Callable[[], tuple[int, int]]) -> None:
        self._connect = connect
        self._loop = Loop()
        self._multiplexer = Multiplexer(is_host=False, max_accepted=2**31)
        self._multiplexer.on_renew = self._abandon
        self._unsent = memoryview(b"")
        self._host_is_there = True
        self._newest = 0
        self._read_size = frames.MAX_DATA
        self._redirect: Redirect | None = None
        self._operations: dict[str, Callable[[Channel], object]] = {"start": self._start}

    def serve(self) -> int:
        # Every signal but SIGCHLD is blocked, so that the workload's `pkill python` passes us by.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
        # What the caller ignores, as under nohup, must not be ignored by every command too.
        for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
            if signal.getsignal(number) in (signal.SIG_IGN, signal.default_int_handler):
                signal.signal(number, signal.SIG_DFL)
        self._attach()
        while self._host_is_there:
            self._loop.turn()
            self._send()
        return 0

    def _attach(self) -> None:
        self._incoming, self._outgoing = self._connect()
        os.set_blocking(self._incoming, False)
        os.set_blocking(self._outgoing, False)
        self._loop.watch(self._incoming, READ, self._receive)

    def _on_cut(self) -> None:
        self._loop.unwatch(self._incoming, READ)
        self._loop.unwatch(self._outgoing, WRITE)
        self._unsent = memoryview(b"")
        self._host_is_there = self._multiplexer.quiet
        if self._host_is_there:
            self._attach()

    def _receive(self) -> None:
        try:
            data = os.read(self._incoming, self._read_size)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_cut()
            return
        self._read_size = WINDOW if len(data) >= frames.MAX_DATA else frames.MAX_DATA  # fewer turns for bulk
        for channel in self._multiplexer.receive(data):
            if channel.id % 2 and channel.id > self._newest:
                self._newest = channel.id
                self._operations[channel.request["op"]](channel)
            if channel.on_change:
                channel.on_change()

    def _send(self) -> None:
        while self._host_is_there:
            if not self._unsent:
                data, drained = self._multiplexer.data_to_send()
                if not data:
                    self._loop.unwatch(self._outgoing, WRITE)
                    return
                self._unsent = memoryview(data)
                for channel in drained:
                    if channel.on_change:
                        channel.on_change()
            try:
                self._unsent = self._unsent[os.write(self._outgoing, self._unsent) :]
            except BlockingIOError:
                self._loop.watch(self._outgoing, WRITE, self._send)
                return
            except OSError:
                self._on_cut()

    def _start(self, channel: Channel) -> None:
        setup: StartRequest = channel.request
        os.umask(0o022)
        if "redirect" in setup:
            self._redirect = Redirect(setup["redirect"], user_space=setup["netfilter"] == "iptables")
        confine.apply(setup)
        libc.prctl(libc.PR_SET_NAME, b"isolate-agent")
        if "largest_file" in setup:
            workload.limit_file_size(setup["largest_file"])
        if setup["processes"] is not None:
            workload.limit_processes(setup["processes"] + SPARE_PROCESSES)
        context = self._context = Context(self._loop, setup)
        self._watch_children()
        renames.assist(context)
        if "proxy" in setup:
            ProxyListener(self._loop, self._multiplexer, setup["proxy"], self._redirect)
        cells = Interpreters(context)
        self._operations = {
            "cell": cells.add,
            "reset": cells.add,
            "command": lambda channel: Command(context, channel),
            "script": lambda channel: Command(context, channel),
            "file": FileWorkers(context).add,
            "preload": self._preload,
            "dial": lambda channel: forward(self._loop, channel, self._redirect),
            "mirror": lambda channel: MirrorWorker(context, channel),
            "shed": self._shed_memory,
            "renew": self._renew,
        }
        self._report(channel)

    def _report(self, channel: Channel) -> None:
        report = confine.report(self._context.setup)
        report["began"] = self._context.began
        if self._redirect:
            report["redirect_refusal"] = self._redirect.refusal
        channel.send(report)
        channel.close()

    def _abandon(self, channels: list[Channel]) -> None:
        """This is a copy, and these are the original's. Calls are stopped, and relayed sockets reset."""
        self._newest = 0
        for channel in channels:
            stop: Control = {"stop": True}
            channel.messages = [] if channel.request.get("follow") else [stop]
            if channel.on_change:
                channel.on_change()

    def _renew(self, channel: Channel) -> None:
        """A copy's first request. It brings what a template was started without."""
        request: RenewRequest = channel.request
        setup = self._context.setup
        setup["env"] = request["env"]
        if self._redirect:
            self._redirect.renew()
        if "proxy" in request and "proxy" not in setup:
            setup["proxy"] = request["proxy"]
            ProxyListener(self._loop, self._multiplexer, setup["proxy"], self._redirect)
        self._report(channel)

    def _preload(self, channel: Channel) -> None:
        """Import here, so that every interpreter and script is born with the modules. No code has run yet."""
        request: PreloadRequest = channel.request
        os.environ.update(self._context.setup["env"])
        stream = [os.dup(fd) for fd in (0, 1)]  # a module that prints must not reach the host's stream
        silence = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(silence, fd)
        failure = preload.import_all(request["names"])
        sys.path_importer_cache.clear()  # or each copy would, at the cost of hundreds of page faults
        evaluate.flush()
        self._context.usual_memory = peak_memory()
        for fd in (0, 1):
            os.dup2(stream[fd], fd)
        for fd in (*stream, silence):
            os.close(fd)
        channel.send({"failure": failure})
        channel.close()

    def _watch_children(self) -> None:
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.siginterrupt(signal.SIGCHLD, False)  # a call that waits for a supervisor would fail
        self._loop.watch(self._woken, READ, self._reap)

    def _reap(self) -> None:
        try:
            os.read(self._woken, 4096)
            while True:
                pid, status, usage = debugging.wait_for_exit(os.WNOHANG)
                if not pid:
                    return
                if pid in self._context.children:
                    self._context.children.pop(pid)(status, usage)
        except (BlockingIOError, ChildProcessError):
            return

    def _shed_memory(self, channel: Channel) -> None:
        """The host has seen the sandbox pass its limit: kill the largest process, as a kernel would."""
        table = processes.table().values()
        candidates = [process for process in table if process.running and process.pid != os.getpid()]
        if candidates:
            victim = max(candidates, key=lambda process: process.resident)
            processes.send(victim.pid, signal.SIGKILL)
        channel.close()


def main() -> int:
    """Serve the host on stdin and stdout. A restored checkpoint finds its new stream in the same place."""
    return Agent(lambda: (0, 1)).serve()
