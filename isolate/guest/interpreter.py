"""The stateful interpreter: runs one cell after another in one `__main__`."""

from __future__ import annotations

import marshal
import os
import resource
import struct
import sys

from ..shared import frames, plain
from ..shared.c_modules import signal, socket
from ..shared.constants import PRIVATE_FD
from . import display, evaluate, late, packages, preload, tools
from .notebook import Notebook
from .ordering import Order
from .threads import end_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from ..shared.messages import CellRequest, PythonReply

TOOL_SOCKET_FD = PRIVATE_FD + 1
# A cell's exit code, CPU time and peak memory.
DONE = struct.Struct("!BdQ")


class Interpreter:
    def __init__(self) -> None:
        os.set_inheritable(PRIVATE_FD, False)
        os.set_inheritable(TOOL_SOCKET_FD, False)
        self._control = socket.socket(fileno=PRIVATE_FD)
        self._decoder = frames.Decoder(frames.MAX_REQUEST)
        self._pid = os.getpid()
        self._count = 0
        self._installs = 0
        self._running = False
        self._interrupted = False
        self._has_tools = False
        self._event_loop: Any = None
        self._namespace = evaluate.become_main(self._on_interrupt)
        self._order = Order(self._control, self._decoder, sys.stdout, sys.stderr)
        self._notebook = Notebook(self._namespace, self._order, self._wait)

    def serve(self) -> int:
        while True:
            request = self._receive()
            if request is None:
                return 0
            cpu_before = self._usage()[0]
            self._order.open()
            display.collector.send = self._order.send
            exit_code, reply = self._run(request)
            self._order.close()
            display.collector.take(reply)
            evaluate.flush()
            if os.getpid() != self._pid:
                return exit_code  # a child that the cell forked has run off the cell's end
            if signal.getsignal(signal.SIGINT) != self._on_interrupt:
                signal.signal(signal.SIGINT, self._on_interrupt)  # the next cell's timeout depends on it
            if request.get("stdin") or "get" in request or _stdin_is_closed():
                _replace_stdin(os.open(os.devnull, os.O_RDONLY))
            cpu_time, peak_memory = self._usage()
            done = DONE.pack(exit_code, cpu_time - cpu_before, peak_memory)
            self._send(plain.encode(reply) if reply else b"", done)

    def _receive(self) -> CellRequest | None:
        while True:
            data, rights, _, _ = self._control.recvmsg(frames.MAX_DATA, socket.CMSG_SPACE(4))
            if not data:
                return None
            for _, _, descriptor in rights:
                _replace_stdin(*struct.unpack("i", descriptor))
            for kind, _, _, payload in self._decoder.feed(data):
                if kind == frames.OPEN:  # and not an answer whose wait was interrupted
                    request: CellRequest = marshal.loads(payload)
                    return request

    def _send(self, reply: bytes, done: bytes) -> None:
        out = bytearray()
        for at in range(0, len(reply), frames.MAX_DATA):
            out += frames.pack(frames.DATA, payload=reply[at : at + frames.MAX_DATA])
        out += frames.pack(frames.CLOSE, payload=done)
        self._control.sendall(out)

    def _usage(self) -> tuple[float, int]:
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_time = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        return cpu_time, max(own.ru_maxrss, children.ru_maxrss) * 1024

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self._running:
            self._interrupted = True
            raise KeyboardInterrupt

    def _run(self, request: CellRequest) -> tuple[int, PythonReply]:
        limit = display.collector.limit = request["max_output"]
        failure = preload.import_all(request.get("preload", ()))
        if request["code"] is None:  # only to have the interpreter started
            return 0, evaluate.describe_value(failure, limit)
        self._count += "get" not in request
        self._interrupted = False
        if "tools" in request and not self._has_tools:
            self._has_tools = True
            tools.install(self._namespace, TOOL_SOCKET_FD, request["tools"])
        if "variables" in request:
            evaluate.bind(self._namespace, request["variables"])
        # A module written since the last cell may be newer than the directory's cached listing shows.
        sys.path_importer_cache.pop(request["workdir"], None)
        if "installs" in request and request["installs"] != self._installs:
            self._installs = request["installs"]
            packages.refresh(request["packages"])
        threads_before = set(sys._current_frames())
        environment_before = _set_environment(request["env"]) if "env" in request else None
        try:
            try:
                self._running = True
                if "data" in request:
                    data = late.load("data.inside", lambda: request["data"]["codec"])
                    if "get" in request:
                        return 0, self._get(data, request)
                    data.bind(self._namespace, request["data"])
                return 0, self._evaluate(request["code"], limit)
            finally:
                self._running = False
        except SystemExit as exit:
            return evaluate.exit_code_of(exit), {}
        except BaseException as error:
            return 1, evaluate.describe_error(error, limit)
        finally:
            if environment_before:
                _set_environment(environment_before)
            if self._interrupted:
                self._end_threads(set(sys._current_frames()) - threads_before)

    def _evaluate(self, code: str, limit: int) -> PythonReply:
        try:
            value = self._notebook.run(code, f"<cell {self._count}>")
            reply = evaluate.describe_value(value, limit, self._notebook.is_quiet)
        except BaseException:
            display.collector.salvage_figures(draw=not self._interrupted)  # drawing could outlast the grace
            raise
        display.collector.show_figures()
        return reply

    def _get(self, data: Any, request: CellRequest) -> PythonReply:
        """The reply's value says why nothing was sent, if nothing was."""
        pipe = os.dup(0)
        try:
            _replace_stdin(os.open(os.devnull, os.O_RDONLY))
            source = data.checked_expression(request["code"])
            value = evaluate.evaluate(source, "<get>", self._namespace, self._wait)
            refusal = data.send(pipe, value, request["get"], request["data"]["limit"])
        finally:
            os.close(pipe)
        return {"value": refusal} if refusal else {}

    def _wait(self, coroutine: Any) -> Any:
        """Await on one lasting loop, so that what a cell binds to it works in the next."""
        asyncio = evaluate.standard("asyncio")
        if self._event_loop is None or self._event_loop.is_closed():
            self._event_loop = asyncio.new_event_loop()
        loop = self._event_loop
        asyncio.set_event_loop(loop)
        tasks_before = asyncio.all_tasks(loop)
        cell = loop.create_task(coroutine)
        try:
            return loop.run_until_complete(cell)
        except SystemExit:
            if cell.done() and not cell.cancelled():
                cell.exception()  # or asyncio would complain that nobody had looked
            raise
        except KeyboardInterrupt as interrupt:
            started = asyncio.all_tasks(loop) - tasks_before
            for task in started:
                task.cancel()
            if started:
                loop.run_until_complete(asyncio.wait(started))
            try:
                cell.result()
            except asyncio.CancelledError as cancellation:
                # This shows where the cell was waiting, rather than where the loop was.
                raise interrupt.with_traceback(cancellation.__traceback__) from None
            raise

    def _end_threads(self, threads: set[int]) -> None:
        """Have the threads of an interrupted cell exit when they next run Python code."""
        for thread in threads:
            end_thread(thread)
        if threads and self._event_loop and not self._event_loop.is_closed():
            self._event_loop.set_default_executor(
                evaluate.standard("concurrent.futures").ThreadPoolExecutor()
            )


def _stdin_is_closed() -> bool:
    """`exit()` closes it."""
    try:
        return sys.__stdin__.closed  # type: ignore[union-attr]
    except (AttributeError, ValueError):  # replaced, or detached
        return False


def _replace_stdin(fd: int) -> None:
    if fd:
        os.dup2(fd, 0)
        os.close(fd)
    evaluate.renew_stdin()


def _set_environment(wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return what was there before. None is a variable that is not set."""
    before = {name: os.environ.pop(name, None) for name in wanted}
    os.environ.update({name: text for name, text in wanted.items() if text is not None})
    return before


def main() -> int:
    return Interpreter().serve()
