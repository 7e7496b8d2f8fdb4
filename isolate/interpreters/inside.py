"""The parent of a further interpreter, inside the sandbox. It is sent in on demand, so no start pays for it.

    agent ── this process ── python, bash, node or R

As a subreaper it keeps the interpreter's orphans apart, so a timeout in one interpreter spares the others'.
Python takes its cells straight from the agent. For any other language this process takes them, and passes
each to the language's driver, by these descriptors:

    240  a digit for each cell: the sum of 1 if it has input, 2 if it has variables or an environment, and 4
         if the last was interrupted
    242  a file with the cell's code, variables and environment, with a NUL after each
    0    a file with the cell's input
    241  the driver's answers: a NUL, a line "EXIT_CODE SIZE", and then a record of that size in the `plain`
         format, with any of "text", "value", "error" and "outputs". The first answer says that it is ready.
         What comes before the NUL is dropped: this is bash's own stdout, on which the code's traps may print.

The code can write there too. What it sends is decoded here, as the code's own user, and checked by the host.
"""

from __future__ import annotations

import os
import select

from ..guest import debugging, display, interpreter, workload
from ..shared import frames, libc, plain, processes
from ..shared.c_modules import signal
from ..shared.constants import REPLY_PARTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..shared.messages import CellRequest, PythonReply, StartRequest

# Above 200, which scripts take for `flock`.
_WAKE_FD, _ANSWERS_FD, _CELL_FD = 240, 241, 242
_LONGEST_HEADER = 32
# However small the output limit, a record may be this large. Its parts are then cut or dropped one by one.
_LEAST_RECORD = 32 * 1024 * 1024
_PR_SET_PDEATHSIG = 1


def main(setup: StartRequest, first: CellRequest) -> int:
    launch = first["launch"]
    environment = workload.enter(setup, first.get("user"), first.get("cwd"), launch["env"])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until there is a cell to interrupt
    try:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        adopts = True
    except OSError:  # gVisor before 2023
        adopts = False
    ends = _Ends() if "driver" in launch else None
    if ends:
        _refill(ends.cell, launch["driver"].encode())

    def become_interpreter() -> int:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.write(workload.PRIVATE_FD, frames.pack(frames.OPEN, os.getpid(), adopts))
        workload.expose(setup)
        if not ends:
            os.set_inheritable(interpreter.TOOL_SOCKET_FD, True)
            return workload.run_python(setup, environment, interpreter.main)
        for target, fd in ends.theirs.items():
            os.dup2(fd, target)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        return workload.execute(launch["programs"], launch["arguments"], environment)

    child = os.fork()
    if not child:
        workload.finish(become_interpreter)
    libc.prctl(libc.PR_SET_NAME, b"isolate-driver")
    workload.expose(setup)
    # As with the agent, the code's `pkill python` and `kill 0` pass us by.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD, signal.SIGINT})
    if ends:
        return Bridge(child, ends).serve()
    libc.close_all_but(workload.PRIVATE_FD)  # at its reset the agent would kill us, and lose the exit code
    while True:
        _reap(child, 0)


def _reap(child: int, options: int) -> None:
    """Collect orphans. When the interpreter ends, so does this process, in the same way."""
    while True:
        pid, status, _ = debugging.wait_for_exit(options)
        if not pid:
            return
        if pid == child and os.WIFEXITED(status):
            os._exit(os.WEXITSTATUS(status))
        if pid == child:
            number = os.WTERMSIG(status)
            libc.prctl(libc.PR_SET_DUMPABLE, 0)  # a core dump would be ours
            if number != signal.SIGKILL:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            os.kill(os.getpid(), number)


class _Ends:
    """The descriptors between us and a driver. We keep both ends of each: its exit comes as SIGCHLD."""

    def __init__(self) -> None:
        woken, self.wake = os.pipe()
        self.answers, answer = os.pipe()
        self.cell, self.input = libc.memfd_create("cell"), libc.memfd_create("input")
        self.theirs = {0: self.input, _WAKE_FD: woken, _ANSWERS_FD: answer, _CELL_FD: self.cell}


def _refill(fd: int, data: bytes) -> None:
    """The driver shares the file's position."""
    os.ftruncate(fd, 0)
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], done)
    os.lseek(fd, 0, os.SEEK_SET)


class Bridge(interpreter.Interpreter):
    """To the agent it is a Python interpreter like any other."""

    def __init__(self, child: int, ends: _Ends) -> None:
        super().__init__()
        self._child, self._ends = child, ends
        self._is_ready = self._had_input = False
        self._unread = bytearray()
        self._used: tuple[float, int] | None = (0.0, 0)
        self._status = os.open(f"/proc/{child}/stat", os.O_RDONLY)
        self._signalled, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll = select.poll()
        for fd in (self._signalled, ends.answers):
            self._poll.register(fd, select.POLLIN)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: _reap(child, os.WNOHANG))
        _reap(child, os.WNOHANG)

    def _on_interrupt(self, number: int, frame: object) -> None:
        self._interrupted = True
        super()._on_interrupt(number, frame)

    def _usage(self) -> tuple[float, int]:
        """Looking is slow under gVisor, so a cell counts from the end of the last."""
        if self._used is None:
            process = processes.Process(self._child, os.pread(self._status, 4096, 0))
            self._used = process.cpu_time, process.resident
        return self._used

    def _run(self, request: CellRequest) -> tuple[int, PythonReply]:
        limit = display.collector.limit = request["max_output"]
        self._used = None
        if not self._is_ready:
            self._answer(limit)
            self._is_ready = True
        if request["code"] is None:
            return 0, {}
        try:
            self._take_input(request.get("stdin", False))
        except KeyboardInterrupt:
            return 128 + signal.SIGINT, {}
        cell = "\0".join((request["code"], *request["bindings"], ""))
        _refill(self._ends.cell, cell.encode(errors="surrogateescape"))
        flags = request.get("stdin", False) + 2 * any(request["bindings"]) + 4 * self._interrupted
        self._interrupted = False
        os.write(self._ends.wake, b"%d" % flags)
        exit_code, answer = self._answer(limit)
        return exit_code, _reply(answer, limit)

    def _take_input(self, has_input: bool) -> None:
        """Neither node nor R can change its stdin, so that is a file, which is filled before the cell."""
        if has_input or self._had_input:
            _refill(self._ends.input, b"")
        self._had_input = has_input
        size = 0
        try:
            self._running = has_input
            while has_input and (data := os.read(0, frames.MAX_DATA)):
                size += os.pwrite(self._ends.input, data, size)
        finally:
            self._running = False

    def _answer(self, limit: int) -> tuple[int, dict[str, Any] | None]:
        """None stands for a record that is too large to be of use."""
        while b"\0" not in self._unread:
            self._unread = bytearray(self._read())
        del self._unread[: self._unread.index(0) + 1]
        while b"\n" not in self._unread[:_LONGEST_HEADER] and len(self._unread) < _LONGEST_HEADER:
            self._unread += self._read()
        header, _, self._unread = self._unread.partition(b"\n")
        if not all(map(bytearray.isdigit, header.split(b" ", 1))) or b" " not in header:
            raise workload.Refused("the interpreter's driver sent something other than an answer")
        exit_code, size = map(int, header.split())
        keeps = size <= max(REPLY_PARTS * limit, _LEAST_RECORD)
        while len(self._unread) < size:
            if not keeps:
                size -= len(self._unread)
                self._unread.clear()
            self._unread += self._read()
        record = bytes(self._unread[:size])
        del self._unread[:size]
        return exit_code & 0xFF, (plain.decode_record(record) if size else {}) if keeps else None

    def _read(self) -> bytes:
        ready = dict(self._poll.poll())
        if self._signalled in ready:
            os.read(self._signalled, 4096)
        return os.read(self._ends.answers, 65536) if self._ends.answers in ready else b""


def _reply(answer: dict[str, Any] | None, limit: int) -> PythonReply:
    """Hold a driver's answer to the limits that Python's cells have."""
    if not answer:
        return {"truncated": True} if answer is None else {}
    reply: PythonReply = {"truncated": bool(answer.get("truncated"))}
    for output in answer.get("outputs", ()):
        display.collector.add(output, raw=True)
    if "text" in answer:
        display.collector.add({"text/plain": answer["text"]}, raw=True, is_last=True)
    if answer.get("value") is not None:
        try:
            reply["value"] = plain.encode(answer["value"], limit)
        except plain.TooLarge:
            reply["truncated"] = True
    if "error" in answer:
        name, message, text = clipped = [display.clip(str(part), limit) for part in answer["error"]]
        reply["error"] = {"name": name, "message": message, "traceback": text}
        reply["truncated"] |= clipped != answer["error"]
    return reply
