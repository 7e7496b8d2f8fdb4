"""Small file operations, done by a worker that stays for the next one. A fork would cost far more than they.

Each user has a worker of its own. It gets a request on its socket, and answers there with one frame. What is
too large for that goes through its pipes, as from any `Worker`, and then it exits, which frees its memory.

The code can kill it at any moment. It does nothing until it has taken all of a request from the socket, so
a request that is still there has not been begun, and only such a one is handed to another worker.
"""

from __future__ import annotations

import marshal
import os

from ..shared import Violation, frames, libc, processes
from ..shared.c_modules import signal, socket
from ..shared.constants import SMALL_FILE
from ..shared.multiplexer import REPLY, STDERR, STDOUT, Channel
from . import files, workload
from .commands import Worker
from .job import Context, Job, exited, outcome_of, peak_memory
from .loop import READ, WRITE
from .pipes import Source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from ..shared.messages import FileRequest, Outcome, StartRequest

_SOCKET_FD = workload.PRIVATE_FD + 1
_MOST_IDLE = 3
# Of the host's reply timeout, 20 ms as a rule: how long an operation waits for a busy or stopped worker.
_SHARE_OF_WAITING = 0.004


class FileWorkers:
    """Hands each operation to a worker of its user. One that hangs holds up the others only for a moment."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.seconds_to_wait = context.setup["reply_timeout"] * _SHARE_OF_WAITING
        self._idle: dict[str | None, ReusableWorker] = {}
        self._busy: set[ReusableWorker] = set()
        self.waiting: list[Operation] = []
        self._is_timing = False

    def add(self, channel: Channel) -> None:
        if "keep_below" in channel.request:
            self.waiting.append(Operation(self, channel))
            self._advance()
        else:
            Worker(self.context, channel)

    def on_idle(self, worker: ReusableWorker) -> None:
        self._busy.remove(worker)
        if worker.user in self._idle:
            self._idle.pop(worker.user).kill()
        elif len(self._idle) == _MOST_IDLE:
            self._idle.pop(next(iter(self._idle))).kill()
        self._idle[worker.user] = worker
        self._on_progress()

    def on_gone(self, worker: ReusableWorker) -> None:
        self._busy.discard(worker)
        if self._idle.get(worker.user) is worker:
            del self._idle[worker.user]
        self._on_progress()

    def _on_progress(self) -> None:
        self.context.loop.cancel(self._stop_waiting)
        self._is_timing = False
        self._advance()

    def _advance(self) -> None:
        taken = {worker.user for worker in self._busy}
        for operation in list(self.waiting):
            user = operation.request["user"]
            if user in self._idle or user not in taken:
                taken.add(user)
                self._start(operation)
        if self.waiting and not self._is_timing:
            self._is_timing = True
            self.context.loop.call_later(self.seconds_to_wait, self._stop_waiting)

    def _stop_waiting(self) -> None:
        self._is_timing = False
        if self.waiting:
            self._start(self.waiting[0])
            self._advance()

    def _start(self, operation: Operation) -> None:
        self.waiting.remove(operation)
        if worker := self._idle.pop(operation.request["user"], None):
            worker.submit(operation)
        else:
            try:
                worker = ReusableWorker(self, operation)
            except OSError as error:
                operation.fail_to_start(error)
                return
        self._busy.add(worker)


class Operation(Job):
    """It has a `leader` while a worker has it."""

    request: FileRequest

    def __init__(self, workers: FileWorkers, channel: Channel) -> None:
        super().__init__(workers.context, channel)
        self._workers = workers

    def stop(self) -> None:
        if not self.leader:
            self._workers.waiting.remove(self)
            self.finish(exited(128 + signal.SIGINT))
        elif self.request["task"]["action"] == "write":  # killed now, it would leave its draft
            processes.send(self.leader, signal.SIGCONT)
            self.context.loop.call_later(self.context.setup["reply_timeout"] / 2, self._kill)
        else:
            self._kill()

    def _kill(self) -> None:
        processes.send(self.leader, signal.SIGKILL)

    def held_up_by(self) -> list[int]:
        return [self.leader]

    def finish(self, outcome: Outcome) -> None:
        self.context.loop.cancel(self._kill)
        self.report(outcome)
        self.close()


class ReusableWorker:
    """The agent's end of one worker, which is born with its first operation."""

    def __init__(self, workers: FileWorkers, first: Operation) -> None:
        self._workers, self._loop = workers, workers.context.loop
        self.user = first.request["user"]
        self._operation: Operation | None = None
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._unsent = memoryview(b"")
        self._sources: list[Source] = []
        self._is_gone = False
        # Its own end stays open here, to show what it has not taken.
        self._socket, self._theirs = socket.socketpair()
        outputs = []
        try:
            for lane in (STDOUT, STDERR, REPLY):
                ours, output = os.pipe()
                outputs.append(output)
                self._sources.append(Source(self._loop, ours, lane))
            stdio, private = [workers.context.null, *outputs[:2]], [outputs[2], self._theirs.fileno()]
            self._pid = workload.fork(lambda: _serve(workers.context, first.request), stdio, private)
        except OSError:
            self._close()
            raise
        finally:
            for fd in outputs:
                os.close(fd)
        workers.context.children[self._pid] = self._on_exit
        self._socket.setblocking(False)
        self._loop.watch(self._socket.fileno(), READ, self._receive)
        self._attach(first)

    def submit(self, operation: Operation) -> None:
        self._attach(operation)
        self._loop.call_later(self._workers.seconds_to_wait, self._wake)
        self._unsent = memoryview(frames.pack(frames.OPEN, payload=marshal.dumps(operation.channel.request)))
        self._send()

    def kill(self) -> None:
        if not self._is_gone:  # or its number may be another's
            processes.send(self._pid, signal.SIGKILL)

    def _wake(self) -> None:
        """The code may have stopped it."""
        processes.send(self._pid, signal.SIGCONT)

    def _attach(self, operation: Operation) -> None:
        self._operation, operation.leader, operation.sources = operation, self._pid, self._sources
        for source in self._sources:
            source.channel = operation.channel

    def _detach(self, operation: Operation) -> None:
        self._loop.cancel(self._wake)
        self._operation, operation.leader, operation.sources = None, 0, []
        for source in self._sources:
            source.channel = None
            source.resume()

    def _send(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self.kill()
        if self._unsent:
            self._loop.watch(self._socket.fileno(), WRITE, self._send)
        else:
            self._loop.unwatch(self._socket.fileno(), WRITE)

    def _receive(self) -> None:
        try:
            data = self._socket.recv(frames.MAX_DATA)
            if not data:
                raise Violation("the socket has been shut down")
            for _, size, _, payload in self._decoder.feed(data):
                self._on_answer(payload[:size], payload[size:])
        except BlockingIOError:
            return
        except (OSError, Violation):
            self._loop.unwatch(self._socket.fileno(), READ)
            self.kill()

    def _on_answer(self, content: bytes, answer: bytes) -> None:
        operation = self._operation
        if not operation:
            raise Violation("an answer to no operation")
        self._detach(operation)
        operation.channel.write(STDOUT, content)
        operation.channel.write(REPLY, answer)
        operation.finish(exited(0))
        if not self._is_gone:
            self._workers.on_idle(self)

    def _on_exit(self, status: int, usage: Any) -> None:
        self._is_gone = True
        self._receive()  # it may have answered just before
        if operation := self._operation:
            if self._has_left_its_request() and not operation.stopping:
                self._detach(operation)
                self._workers.waiting.insert(0, operation)
            else:
                operation.finish(outcome_of(status, usage))
        self._close()
        self._workers.on_gone(self)

    def _has_left_its_request(self) -> bool:
        self._theirs.setblocking(False)  # a preloaded module's default timeout would outlast MSG_DONTWAIT
        try:
            return bool(self._unsent or self._theirs.recv(1))
        except OSError:
            return False

    def _close(self) -> None:
        self._loop.cancel(self._wake)
        for event in (READ, WRITE):
            self._loop.unwatch(self._socket.fileno(), event)
        self._socket.close()
        self._theirs.close()


# In the worker.


def _serve(context: Context, request: FileRequest) -> int:
    setup = context.setup
    libc.prctl(libc.PR_SET_NAME, b"isolate-files")
    name = request["user"]
    workload.enter(setup, name, "/")
    agent = socket.socket(fileno=_SOCKET_FD)
    agent.setblocking(True)
    decoder = frames.Decoder(frames.MAX_REQUEST)
    while True:
        if setup.get("supervised"):
            libc.prctl(libc.PR_SET_DUMPABLE, 1)  # the supervisor reads a call's arguments from our memory
        if not _carry_out(request, context.began, agent):
            return 0
        if setup.get("supervised"):
            libc.prctl(libc.PR_SET_DUMPABLE, 0)
        # Only a look: a process that is killed while it waits may still take what comes.
        if not agent.recv(1, socket.MSG_PEEK) or not _is_still(setup, name):
            return 0
        while not (taken := decoder.feed(data := agent.recv(frames.MAX_DATA))):
            if not data:
                return 0
        request = marshal.loads(taken[0][3])


def _is_still(setup: StartRequest, name: str | None) -> bool:
    """Whether we are that user as it is now. Root may change its number or its groups at any time."""
    try:
        user = workload.account(setup, name)
    except (OSError, ValueError, workload.Refused):
        return False  # a new worker will say what is wrong
    return not user or (user.uid, user.gid, {*user.groups}) == (os.getuid(), os.getgid(), {*os.getgroups()})


def _carry_out(request: FileRequest, began: int, agent: socket.socket) -> bool:
    """Return whether this worker is to stay."""
    held: list[bytes] = []
    is_small = True

    def send(pieces: Iterable[bytes]) -> None:
        nonlocal is_small
        pieces, size = iter(pieces), 0
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size > SMALL_FILE:
                is_small = False
                files.write_all(1, held)
                held.clear()
                files.write_all(1, pieces)

    answer = files.answer_of(request, lambda: files.carry_out_small(request["task"], began, send))
    content = b"".join(held)
    if is_small and len(content) + len(answer) <= frames.MAX_DATA:
        agent.sendall(frames.pack(frames.CLOSE, len(content), 0, content + answer))
        return peak_memory() < request["keep_below"]
    files.write_all(1, [content])
    files.write_all(workload.PRIVATE_FD, [answer])
    return False
