"""The multiplexer on a live stream. Any thread may write. The reactor reads, but for quick answers."""

from __future__ import annotations

import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import attrs

from ...backends.base import Stream
from ...errors import ProtocolError, SandboxClosedError, SandboxError
from ...shared import Violation, frames, plain
from ...shared.messages import Request
from ...shared.multiplexer import Channel, Multiplexer
from ..drivers.reactor import reactor, set_muted
from ..drivers.steps import Notifier, Op, Wait, deadline_in, offload


@attrs.frozen
class Ending:
    """Why a connection is over. With a `reason`, the calls under way get a `Result` rather than the error."""

    message: str
    reason: str | None = None
    kind: type[SandboxError] = SandboxClosedError


DIED = Ending("The sandbox died.", reason="signal")


class Connection:
    """`on_end` is called once, from any thread and perhaps under the lock, so it must not block."""

    def __init__(self, stream: Stream, preamble: bytes, on_end: Callable[[], None]) -> None:
        self.ending: Ending | None = None
        self.was_cut = False
        # Why the sandbox was killed from outside, if it was.
        self.explain_death: Callable[[], Ending | None] = lambda: None
        self.notifier = Notifier()
        self.loop = reactor()
        self._stream: Stream | None = None
        self._on_end = on_end
        self._lock = threading.RLock()
        self._multiplexer = Multiplexer(is_host=True, max_accepted=0)
        self._unsent = memoryview(preamble)
        self._awaiting_room = False
        self._reader = 0  # the thread that reads in place of the reactor, if one does
        self._acceptors: dict[str, tuple[Callable[[Channel], None], int]] = {}
        self._newest_accepted = 0
        self._attach(stream)

    @property
    def paused(self) -> bool:
        return self._multiplexer.paused

    def open(
        self, request: Request, on_change: Callable[[], None], room: int = frames.MAX_REQUEST
    ) -> Channel:
        """`on_change` is called under the lock, whenever the channel has news or the connection ends."""
        try:
            encoded = plain.encode(request, room)
        except plain.TooLarge:
            raise ValueError(
                f"the code, arguments and variables of one call may take {room >> 20} MiB (an eighth of "
                f"limits.memory, up to {frames.MAX_REQUEST >> 20} MiB); "
                "send large data as `input` or with `files`"
            ) from None
        with self._editing():
            channel = self._multiplexer.open(request, encoded)
            channel.on_change = on_change
        return channel

    def read_here(self, ready: Callable[[], object], until: float) -> bool:
        """Read in this thread until `ready()`, and return whether that came before the time `until`.

        Going by way of the reactor would add an eighth to a quick call.
        """
        stream, thread = self._stream, threading.get_ident()
        self._give_back(thread)  # a signal's handler may wait in the midst of a wait
        if not stream or self._acceptors or time.monotonic() >= until or ready():
            return False
        try:
            with self._lock:
                if self._reader or stream is not self._stream:
                    return False
                self._reader = thread
                if not set_muted(self.loop, stream.read_fd, True):
                    return False
                poll = select.poll()
                poll.register(stream.read_fd, select.POLLIN)
            while not ready():
                if (left := until - time.monotonic()) <= 0 or not poll.poll(left * 1000):
                    return False
                with self._lock:
                    if self.ending or self._acceptors or stream is not self._stream:
                        return False
                    try:
                        self._receive(stream)
                    except BaseException as error:
                        self._lose_stream(error)
                        raise
            return True
        finally:
            self._give_back(thread)

    def _give_back(self, thread: int) -> None:
        if self._reader == thread:
            with self._lock:
                if self._stream:
                    set_muted(self.loop, self._stream.read_fd, False)
                self._reader = 0

    def accept(self, op: str, acceptor: Callable[[Channel], None], most: int) -> None:
        """Let the guest have `most` more channels open. `acceptor` gets each new one that asks for `op`.

        It is called on the reactor, under the lock, and may raise `Violation`.
        """
        with self._lock:
            self._acceptors[op] = acceptor, most
            self._multiplexer.max_accepted += most

    def held(self) -> AbstractContextManager[object]:
        """Hold this to touch a channel. Meanwhile, nothing else changes it."""
        return self._lock

    def send_soon(self) -> None:
        """Have the reactor send what is queued. Ctrl-C cannot strike there in mid-frame."""
        self.loop.call_soon_threadsafe(self.flush)

    def flush(self) -> None:
        """Send what is queued. Only for the reactor's thread."""
        with self._lock:
            self._send()

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """Send what is queued on the way out, from this thread, which saves waking another."""
        with self._lock:
            try:
                yield
                self._send()
            except BaseException as error:
                self._lose_stream(error)
                raise

    def _lose_stream(self, error: BaseException) -> None:
        """A signal's handler may have raised between a read or write and its bookkeeping."""
        self.end(Ending(f"The sandbox was destroyed by {type(error).__name__} in mid-frame."))

    def end(self, ending: Ending) -> None:
        with self._lock:
            if self.ending:
                return
            self.ending = ending
            self._on_end()
            self._tell(list(self._multiplexer.channels.values()))
            self.notifier.notify()

    def violate(self, problem: object) -> None:
        self.end(Ending(f"The guest broke the protocol, and was destroyed: {problem}.", kind=ProtocolError))

    def detach(self) -> None:
        """Stop using the stream, so that it can be closed. Not for the reactor's thread."""
        done = threading.Event()
        self.loop.call_soon_threadsafe(self._unwatch, done.set)
        done.wait()

    def replace_stream(self, cut: Callable[[], Stream], reply_timeout: float) -> Op[None]:
        """Bring the stream to rest, let `cut` exchange it, and go on with every channel as it was."""
        try:
            with self._editing():
                self._multiplexer.pause()
            yield from self._await_quiet(reply_timeout)
            yield from offload(self.detach)
            self._attach((yield from offload(cut)))
            with self._editing():
                self._multiplexer.ping()
            yield from self._await_quiet(reply_timeout)
            with self._editing():
                self._multiplexer.resume()
        except BaseException:
            self.end(Ending("The sandbox was destroyed: its stream could not be re-established."))
            raise

    def _await_quiet(self, reply_timeout: float) -> Op[None]:
        yield Wait(self.notifier, lambda: self._multiplexer.quiet or self.ending, deadline_in(reply_timeout))
        if self.ending or not self._multiplexer.quiet:
            raise SandboxClosedError(self.ending.message if self.ending else "The agent did not answer.")

    def _attach(self, stream: Stream) -> None:
        self._stream = stream
        self.loop.call_soon_threadsafe(self.loop.add_reader, stream.read_fd, self._on_readable)

    def _unwatch(self, then: Callable[[], None] | None = None) -> None:
        with self._lock:
            if self._stream:
                self.loop.remove_reader(self._stream.read_fd)
                self.loop.remove_writer(self._stream.write_fd)
            self._stream, self._awaiting_room = None, False
        if then:
            then()

    def _on_readable(self) -> None:
        with self._lock:
            if self.ending or not self._stream:
                self._unwatch()
            elif not self._reader:
                self._receive(self._stream)

    def _receive(self, stream: Stream) -> None:
        try:
            data = stream.read(frames.MAX_DATA)
            changed = self._multiplexer.receive(data)
            self._hand_out(changed)
        except BlockingIOError:
            return
        except OSError:
            data, changed = b"", []
        except Violation as violation:
            self.violate(violation)
            return
        if not data:
            self._on_cut()
        self._send()
        self._tell(changed)
        if self._multiplexer.quiet:
            self.notifier.notify()

    def _hand_out(self, changed: list[Channel]) -> None:
        for channel in changed:
            if channel.id % 2 == 0 and channel.id > self._newest_accepted:
                self._newest_accepted = channel.id
                op = plain.field(channel.request, "op", str)
                if op not in self._acceptors:
                    raise Violation("the guest opened a channel of an unknown kind")
                acceptor, most = self._acceptors[op]
                channels = self._multiplexer.channels.values()
                if len(channels) > most and sum(each.request.get("op") == op for each in channels) > most:
                    raise Violation(f"the guest may open only {most} channels of a kind")
                acceptor(channel)

    def _on_cut(self) -> None:
        if not self.ending:
            explained = self.explain_death()
            self.was_cut = not explained
            self.end(explained or DIED)

    def _on_room(self) -> None:
        with self._lock:
            if self._stream:
                self.loop.remove_writer(self._stream.write_fd)
            self._awaiting_room = False
            self._send()

    def _watch_for_room(self) -> None:
        with self._lock:
            if self._stream and self._awaiting_room:
                self.loop.add_writer(self._stream.write_fd, self._on_room)

    def _send(self) -> None:
        while self._stream and not self._awaiting_room and not self.ending:
            if not self._unsent:
                data, drained = self._multiplexer.data_to_send()
                if not data:
                    return
                self._unsent = memoryview(data)
                self._tell(drained)
            try:
                self._unsent = self._unsent[self._stream.write(self._unsent) :]
            except BlockingIOError:
                self._awaiting_room = True
                self.loop.call_soon_threadsafe(self._watch_for_room)
            except OSError:
                self._on_cut()

    def _tell(self, channels: list[Channel]) -> None:
        for channel in channels:
            if channel.on_change:
                channel.on_change()
            if channel.closed or self.ending:
                channel.on_change = None
