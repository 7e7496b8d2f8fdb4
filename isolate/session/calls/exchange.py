"""Seeing a call through: feeding its stdin and taking its output, in bounded memory."""

from __future__ import annotations

import codecs
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from ...shared import frames
from ..drivers.steps import Notify, Op, deadline_in, offload
from .call import Call

# Takes the next bytes of a lane.
Reader = Callable[[bytes], Op[None]]


class Capture:
    """Keeps the head and the tail of a stream, and hands all of it to `callback` as text."""

    def __init__(self, limit: int, callback: Callable[[str], object] | None = None) -> None:
        self.callback = callback
        self._limit = limit
        self.total = 0
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if callback else None

    @property
    def truncated(self) -> bool:
        return self.total > self._limit

    def take(self, data: bytes) -> Op[None]:
        """No data means that the stream is over."""
        if data:
            self.keep(data)
        if self.callback and self._decoder:
            text = self._decoder.decode(data, final=not data)
            if text:
                yield Notify(self.callback, text)

    def keep(self, data: bytes) -> None:
        self.total += len(data)
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        if len(data) > room:
            # Tiny chunks are joined, or their overhead would outweigh the limit.
            small = self._tail.pop() if self._tail and len(self._tail[-1]) < 1024 else b""
            self._tail.append(small + data[room:])
            self._tail_size += len(data) - room
            while self._tail_size - len(self._tail[0]) >= self._limit - len(self._head):
                self._tail_size -= len(self._tail.popleft())

    def kept_before(self, offset: int) -> int:
        """How much of `value()` comes before that offset in the whole stream."""
        head = len(self._head)
        return offset if offset <= head else max(head, offset - max(0, self.total - self._limit))

    def value(self) -> bytes:
        if not self._tail:
            return bytes(self._head)
        return bytes(self._head) + b"".join(self._tail)[len(self._head) - self._limit :]


class Feed:
    """Stdin, as chunks. If `blocks`, getting the next one may take a while, as reading a disk does."""

    def __init__(self, chunks: Iterator[bytes | memoryview], *, blocks: bool) -> None:
        self._chunks = chunks
        self._blocks = blocks
        self.done = False

    @classmethod
    def of(cls, *pieces: bytes | memoryview) -> Feed:
        views, step = [memoryview(piece) for piece in pieces], frames.MAX_DATA
        return cls((view[at : at + step] for view in views for at in range(0, len(view), step)), blocks=False)

    def pass_on(self, call: Call) -> Op[None]:
        chunk = (yield from offload(self._next)) if self._blocks else self._next()
        self.done = not chunk
        call.write(chunk)

    def _next(self) -> bytes | memoryview:
        batch, size = [], 0
        for chunk in self._chunks:
            batch.append(chunk)
            size += len(chunk)
            if size >= frames.MAX_DATA:
                break
        return batch[0] if len(batch) == 1 else b"".join(batch)


class WholeFeed(Feed):
    """Stdin that is all at hand. The reactor sends it, with no need of the caller's thread."""

    def __init__(self, data: bytes) -> None:
        super().__init__(iter(()), blocks=False)
        self._data = data

    def pass_on(self, call: Call) -> Op[None]:
        self.done = True
        call.write_last(self._data)
        yield from ()


def write_all(call: Call, data: bytes, deadline: float | None = None) -> Op[bool]:
    """Send stdin as fast as the guest takes it. Return whether all of it went."""
    for at in range(0, len(data), frames.MAX_DATA):
        if not (yield call.wait(call.has_room, deadline)) or call.over:
            return False
        call.write(data[at : at + frames.MAX_DATA])
    return True


def exchange(call: Call, feed: Feed | None, readers: Mapping[int, Reader], timeout: float | None) -> Op[None]:
    """Return when the call is over. If the caller leaves with an exception, the call is stopped first."""
    try:
        yield from _exchange(call, feed, readers, deadline_in(timeout))
    except GeneratorExit:
        call.discard()
        raise
    except BaseException:
        yield from call.abandon()
        raise


def _exchange(
    call: Call, feed: Feed | None, readers: Mapping[int, Reader], deadline: float | None
) -> Op[None]:
    def wants_input() -> bool:
        return feed is not None and not feed.done and call.has_room()

    def has_news() -> bool:
        return (
            any(map(call.has_data, readers)) or wants_input() or (call.outcome is not None and not draining)
        )

    # After the outcome only what the guest had buffered is left. Time spent in a reader is not the guest's.
    draining = False
    while True:
        yield call.wait(has_news, deadline)
        over, waited_until = call.over, time.monotonic()
        for lane, data in call.read_all(readers):
            yield from readers[lane](data)
        if over:
            return
        if feed and wants_input():
            yield from feed.pass_on(call)
        if draining:
            assert deadline
            deadline += time.monotonic() - waited_until - 0.001
            if deadline < time.monotonic():
                call.running.connection.violate("a call's output did not end after its outcome")
        elif call.outcome:
            draining, deadline = True, deadline_in(call.running.guest.reply_timeout)
        elif deadline is not None and deadline <= time.monotonic():
            call.time_out()
            deadline = None
