"""The agent's side of the stateful interpreters: one cell at a time, and a new interpreter when one dies."""

from __future__ import annotations

import marshal
import os
import struct

from ..shared import Violation, frames, processes
from ..shared.c_modules import signal, socket
from ..shared.constants import REPLY_PARTS
from ..shared.multiplexer import REPLY, STDERR, STDOUT, VALUE, Channel
from . import interpreter, late, workload
from .job import Context, Job, exited, outcome_of
from .loop import READ, WRITE
from .ordering import Barrier
from .pipes import Sink, Source
from .tool_router import ToolRouter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..shared.messages import CellRequest, Control, Outcome, ResetRequest

# An interrupt is repeated, since one can arrive before the cell has begun or while it is ignored.
_INTERRUPTS = 4
# Of the host's reply timeout, which is longer where the guest is slow.
_SHARE_PER_INTERRUPT = 0.05
# In a running copy no host waits for the cell, and the interpreter is slow until its memory has been read in.
_SHARE_BEFORE_KILL_IN_A_COPY = 1.0
# A cell's first output waits this long, 1 ms as a rule. A quick cell's then goes with its outcome, which
# saves waking the agent and the host a second time.
_SHARE_OF_SILENCE = 0.0002


class Interpreter:
    """The interpreter process and its control socket. The code inside can write anything to that socket."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._loop = cells.context.loop
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._unsent = memoryview(b"")
        self._unsent_fd = -1
        self.cpu_reported = 0.0
        # A further interpreter is the child of `pid`, and names itself before any of the code runs.
        self.child = 0
        self.adopts = False
        self.has_answered = False
        self.sources: list[Source] = []
        self._control, theirs = socket.socketpair()
        self.tool_router = ToolRouter(self._loop)
        outputs = []
        try:
            for lane in (STDOUT, STDERR):
                ours, output = os.pipe()
                outputs.append(output)
                self.sources.append(Source(self._loop, ours, lane))
            private = [theirs.fileno(), self.tool_router.their_tool_socket]
            self.pid = workload.fork(self._main, [cells.context.null, *outputs], private)
        except OSError:
            self.tool_router.close()
            raise
        finally:
            theirs.close()
            os.close(self.tool_router.their_tool_socket)
            for fd in outputs:
                os.close(fd)
        self._control.setblocking(False)
        self._loop.watch(self._control.fileno(), READ, self.receive)

    def _main(self) -> int:
        setup, first = self._cells.context.setup, self._cells.first
        if first:
            inside = late.load("interpreters.inside", lambda: first["launch"]["package"])
            return int(inside.main(setup, first))
        environment = workload.enter(setup)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # until there is a cell to interrupt
        workload.expose(setup)
        os.set_inheritable(interpreter.TOOL_SOCKET_FD, True)
        return workload.run_python(setup, environment, interpreter.main)

    def submit(self, request: bytes, stdin: int) -> None:
        """Send a cell, with the descriptor for its stdin or -1. The descriptor is ours to close."""
        self._unsent = memoryview(bytes(self._unsent) + frames.pack(frames.OPEN, payload=request))
        self._unsent_fd = stdin
        self._send()

    def _send(self) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._unsent_fd))]
        try:
            sent = self._control.sendmsg([self._unsent[: frames.MAX_DATA]], rights[: self._unsent_fd >= 0])
            self._unsent = self._unsent[sent:]
            self._drop_unsent_fd()
        except BlockingIOError:
            pass
        except OSError:
            self.kill()
            self._unsent = memoryview(b"")
        if self._unsent:
            self._loop.watch(self._control.fileno(), WRITE, self._send)
        else:
            self._loop.unwatch(self._control.fileno(), WRITE)

    def _drop_unsent_fd(self) -> None:
        if self._unsent_fd >= 0:
            os.close(self._unsent_fd)
            self._unsent_fd = -1

    def receive(self) -> None:
        try:
            data = self._control.recv(frames.MAX_DATA)
            for kind, number, lane, payload in self._decoder.feed(data):
                if self._cells.current is None:
                    raise Violation("a reply to no cell")
                self.has_answered = True
                if self._cells.first and not self.child:
                    self.child = self._cells.current.leader = number
                    self.adopts = bool(lane)
                else:
                    self._cells.current.on_frame(self, kind, number, payload)
        except BlockingIOError:
            return
        except (OSError, Violation):
            self.kill()
            data = b""
        if not data:
            # It may be on its way out with an exit code of its own, or have become another program.
            self._loop.unwatch(self._control.fileno(), READ)

    def answer(self, frame: bytes) -> None:
        # Unless it has gone, or the code asks without reading the answers.
        if self._control.fileno() >= 0 and len(self._unsent) < frames.MAX_DATA:
            self._unsent = memoryview(bytes(self._unsent) + frame)
            self._send()

    def pids(self) -> list[int]:
        return [self.child, self.pid] if self.child else [self.pid]

    def send_signal(self, number: int) -> None:
        for pid in self.pids():
            processes.send(pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def close(self) -> None:
        self.adopts = False
        self.has_answered = False
        self._drop_unsent_fd()
        for event in (READ, WRITE):
            self._loop.unwatch(self._control.fileno(), event)
        self._control.close()
        self.tool_router.close()


class Cell(Job):
    request: CellRequest | ResetRequest

    def __init__(self, cells: Cells, channel: Channel) -> None:
        super().__init__(cells.context, channel)
        self._cells = cells
        self._interrupts = 0
        self._process: Interpreter | None = None
        self._tool_router: ToolRouter | None = None
        self._barrier: Barrier | None = None
        self._room = (REPLY_PARTS + 1) * self.request.get("max_output", 0)

    def start(self, process: Interpreter, is_new: bool) -> None:
        stdin = -1
        if self.request.get("stdin"):
            stdin, ours = os.pipe()
            self.sink = Sink(self.context.loop, ours, self.channel)
        self._process, self.leader = process, process.child or process.pid
        self.sources = list(process.sources)
        for source in self.sources:
            source.channel = self.channel
        if "get" in self.request:  # it has no stdin, so the pipe for its value goes in that one's place
            ours, stdin = os.pipe()
            self.sources.append(Source(self.context.loop, ours, VALUE, self.channel))
        self._barrier = Barrier(self.channel, self.sources, process.answer)
        if "tools" in self.request:
            self._tool_router = process.tool_router
            self._tool_router.connect(self.channel)
        self.begin(is_new)
        # Only this way can the sender be trusted with `marshal`. Every Python 3 reads version 2.
        process.submit(marshal.dumps(self.channel.request, 2), stdin)
        self.on_change()
        silence = self.context.setup["reply_timeout"] * _SHARE_OF_SILENCE
        self.context.loop.overlook([source.fd for source in self.sources if source.open], silence)

    def on_change(self) -> None:
        super().on_change()
        self._advance_barrier()
        if self._tool_router:
            self._tool_router.deliver_answers()

    def on_message(self, message: Control) -> None:
        if "answer" in message and self._barrier:
            self._barrier.take_answer(*message["answer"])
        super().on_message(message)

    def _advance_barrier(self) -> None:
        if self._barrier:
            self._barrier.advance(hurry=self.stopping or self.channel.closed)

    def on_frame(self, process: Interpreter, kind: int, number: int, payload: bytes) -> None:
        if kind == frames.DATA and len(payload) <= self._room:
            self._room -= len(payload)
            self.channel.write(REPLY, payload)
        elif kind == frames.MESSAGE and self._barrier and len(payload) <= self._room:
            self._room -= len(payload)
            self._barrier.take(number, payload)
        elif kind in (frames.PING, frames.OPEN) and self._barrier:
            self._barrier.begin(number, int.from_bytes(payload[:4], "big"), kind == frames.OPEN)
            self._advance_barrier()
        elif kind == frames.CLOSE and len(payload) == interpreter.DONE.size:
            exit_code, cpu_time, peak_memory = interpreter.DONE.unpack(payload)
            process.cpu_reported += cpu_time
            self.finish(exited(exit_code, cpu_time, peak_memory % 2**63))
        else:
            raise Violation("an unexpected frame from the interpreter")

    def stop(self) -> None:
        if self.finished:
            return
        if not self._process:
            if self is not self._cells.current:  # a reset under way ends when the interpreter has gone
                self.finish(exited(128 + signal.SIGINT))
        elif self._interrupts == _INTERRUPTS:
            self._process.kill()
        else:
            self._interrupts += 1
            # The interrupt goes first, or a cell that waits for a child would run on.
            self._process.send_signal(signal.SIGINT)
            self._process.send_signal(signal.SIGCONT)
            self.kill_members()
            is_last_in_a_copy = self.channel.closed and self._interrupts == _INTERRUPTS
            share = _SHARE_BEFORE_KILL_IN_A_COPY if is_last_in_a_copy else _SHARE_PER_INTERRUPT
            self.context.loop.call_later(self.context.setup["reply_timeout"] * share, self.stop)

    def parent_of_orphans(self) -> int:
        return self._process.pid if self._process and self._process.adopts else os.getpid()

    def held_up_by(self) -> list[int]:
        return super().held_up_by() if self.leader else self._cells.interpreter_pids()

    def finish(self, outcome: Outcome) -> None:
        self.context.loop.cancel(self.stop)
        if self._barrier:
            self._barrier.advance(hurry=True)
        if self._tool_router:
            self._tool_router.connect(None)
        if self.stopping and self.leader:
            self.kill_members()
        self._cells.retire(self, outcome)


class Cells:
    """One interpreter's queue of cells. A reset waits its turn in it. A further one has a `first` request."""

    def __init__(self, context: Context, first: CellRequest | None = None) -> None:
        self.context = context
        self.first = first
        self.current: Cell | None = None
        self._waiting: list[Cell] = []
        self._interpreter: Interpreter | None = None
        self._state_lost = False

    def add(self, channel: Channel) -> None:
        self._waiting.append(Cell(self, channel))
        self._advance()

    def interpreter_pids(self) -> list[int]:
        return self._interpreter.pids() if self._interpreter else []

    def stop_all(self) -> None:
        for cell in [*self._waiting, *filter(None, [self.current])]:
            cell.on_message({"stop": True})

    def retire(self, cell: Cell, outcome: Outcome) -> None:
        if cell is self.current:
            self.current = None
            if self._state_lost:
                outcome["state_lost"] = True
            self._state_lost &= cell.channel.closed  # if this cell was abandoned, the next one tells
        else:
            self._waiting.remove(cell)
        cell.report(outcome)
        cell.close()
        if self._waiting:
            self.context.loop.call_later(0, self._advance)

    def _advance(self) -> None:
        if self.current or not self._waiting:
            return
        cell = self.current = self._waiting.pop(0)
        if cell.request["op"] == "reset":
            if self._interpreter:
                self._interpreter.kill()
                cell.outwait_tracers()
            else:
                cell.finish(exited(0))
            return
        try:
            is_new = self._interpreter is None
            if self._interpreter is None:
                self._interpreter = Interpreter(self)
                self.context.children[self._interpreter.pid] = self._on_exit
            cell.start(self._interpreter, is_new)
        except OSError as error:
            cell.fail_to_start(error)

    def _on_exit(self, status: int, usage: Any) -> None:
        outcome = outcome_of(status, usage)
        # One that could not be started, as in an image with no Python, had no state.
        never_ran = outcome["exit_code"] in (workload.CANNOT_EXECUTE, workload.NOT_FOUND)
        if self._interpreter:
            never_ran &= not self._interpreter.has_answered
            outcome["cpu_time"] = max(0.0, outcome["cpu_time"] - self._interpreter.cpu_reported)
            self._interpreter.close()
        self._interpreter = None
        self._state_lost |= not never_ran
        if self.current:
            self.current.finish(outcome)


class Interpreters:
    """Hands each cell to the interpreter that it names, or to that of `run`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queues: dict[str | None, Cells] = {None: Cells(context)}

    def add(self, channel: Channel) -> None:
        request = channel.request
        name = request.get("interpreter")
        if "launch" in request:
            self._queues[name] = Cells(self._context, request)
        cells = self._queues.get(name)
        if cells is None:  # another thread's close has overtaken it
            job = Job(self._context, channel)
            job.report(exited(workload.CANNOT_EXECUTE))
            job.close()
            return
        if "close" in request:
            del self._queues[name]
            cells.stop_all()
        cells.add(channel)
