"""Many channels over one byte stream.

A channel is one request. Either side may open one: the host uses odd ids, the guest even ones. It has
eight lanes of raw bytes, and carries small messages both ways. The invariants:

1. `STDIN` and `ANSWERS` flow from the side that opened the channel; the other lanes flow towards it.
2. A lane never has more than `WINDOW` unread bytes at its reader, so one stalled lane holds up no other.
3. Only the side that accepted a channel closes it, after all of its data. A later frame from that side
   is a violation. Frames from the opener that crossed the close are dropped.
4. Once `quiet`, no byte is in flight either way, so the stream can be cut and replaced with nothing lost.
   The host asks with `pause`, proves a new stream with `ping`, and goes on with `resume`.
5. A copy of a quiet guest gets a host of its own, whose first frame is RENEW. The guest then abandons every
   channel, and both sides count ids from the start.
"""

from __future__ import annotations

from . import Violation, frames, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .messages import Message, Request

# Questions and answers are the calls of host tools. Outputs are the rich ones of a cell that is under way.
# The last has the value of a `get`.
STDIN, STDOUT, STDERR, REPLY, QUESTIONS, ANSWERS, OUTPUTS, VALUE = LANES = range(8)
_FROM_OPENER, _TO_OPENER = (STDIN, ANSWERS), (STDOUT, STDERR, OUTPUTS, REPLY, QUESTIONS, VALUE)

WINDOW = 1024 * 1024
MAX_MESSAGE = 16 * 1024
MAX_UNREAD_MESSAGES = 64
_MOST_ARRIVALS = 16 * 1024
_NOTHING = memoryview(b"")


class Lane:
    """One direction of bytes. `buffer` holds what is unsent at the writer, and unread at the reader."""

    __slots__ = ("buffer", "credit", "ended", "ending", "uncopied")

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.credit = WINDOW
        self.ending = False
        self.ended = False
        # What is left of `write_last`, which follows `buffer`, or of `pass_on`, which precedes it.
        self.uncopied = _NOTHING

    @property
    def owed(self) -> int:
        """At the reader: the credit that is worth a frame. It is derived, so Ctrl-C cannot lose any."""
        taken = WINDOW - self.credit - len(self.buffer) - len(self.uncopied)
        return taken if taken >= WINDOW // 4 else 0


class Channel:
    def __init__(self, multiplexer: Multiplexer, id: int, request: Any, ours: bool) -> None:
        self.id = id
        # Whoever reads these says which of `messages` they are. The host checks that they are.
        self.request = request
        self.lanes = [Lane(), Lane(), Lane(), Lane(), Lane(), Lane(), Lane(), Lane()]
        # For a reader that wants to know, and empties it: the lane and the size of each frame of data.
        self.arrivals: list[tuple[int, int]] | None = None
        self.messages: list[Any] = []
        self.closed = False
        self.on_change: Callable[[], None] | None = None
        self._multiplexer = multiplexer
        self._ours = ours
        self._closing = False

    def write(self, lane: int, data: bytes | memoryview) -> None:
        """Queue bytes. The queue is the writer's to bound: wait while `lanes[lane].buffer` is long."""
        if not self.closed:
            self.lanes[lane].buffer += data
            self._multiplexer._sending[self.id] = self

    def write_last(self, lane: int, data: bytes) -> None:
        """Queue the rest of a lane, however long, and end it. It is sent from where it lies."""
        self.lanes[lane].uncopied = memoryview(data)
        self.end(lane)

    def end(self, lane: int) -> None:
        if not self.closed:
            self.lanes[lane].ending = True
            self._multiplexer._sending[self.id] = self

    def read(self, lane: int, size: int = WINDOW) -> bytes:
        """Take what has arrived, which lets the peer send more."""
        data = bytes(memoryview(self.lanes[lane].buffer)[:size])
        self.skip(lane, size)
        return data

    def pass_on(self, number: int, write: Callable[[memoryview], int]) -> None:
        """Give what has arrived to `write`, which says how much it took. If it raises, the rest stays."""
        lane = self.lanes[number]
        while lane.uncopied or lane.buffer:
            # A buffer that grows at one end and shrinks at the other is copied each time.
            if not lane.uncopied:
                lane.uncopied, lane.buffer = memoryview(lane.buffer), bytearray()
            lane.uncopied = lane.uncopied[write(lane.uncopied) :] or _NOTHING
            if not self.closed:
                self._multiplexer._sending[self.id] = self

    def skip(self, lane: int, size: int = WINDOW) -> None:
        """The same, for bytes that have been used where they lay, or are not wanted."""
        buffer = self.lanes[lane].buffer
        if buffer and not self.closed:
            self._multiplexer._sending[self.id] = self
        del buffer[:size]

    def send(self, message: Message) -> None:
        self._queue(frames.MESSAGE, 0, plain.encode(message, MAX_MESSAGE))

    def close(self) -> None:
        """Finish a channel that the peer opened, once its queued data has gone."""
        if not self.closed:
            self._closing = True
            self._multiplexer._sending[self.id] = self

    def _queue(self, kind: int, lane: int, payload: bytes) -> None:
        if not self.closed:
            self._multiplexer._queued += frames.pack(kind, self.id, lane, payload)

    def _writes(self, lane: int) -> bool:
        return (lane in _FROM_OPENER) == self._ours

    def _emit(self, out: bytearray) -> bool:
        """Frame one turn's worth of data. Return whether more could go at once."""
        more = waiting = False
        for number in _TO_OPENER if self._ours else _FROM_OPENER:
            lane = self.lanes[number]
            owed = lane.credit < WINDOW and lane.owed
            if owed:
                lane.credit += owed
                out += frames.pack(frames.CREDIT, self.id, number, owed.to_bytes(4, "big"))
        for number in _FROM_OPENER if self._ours else _TO_OPENER:
            lane = self.lanes[number]
            if lane.buffer and lane.credit:
                size = min(len(lane.buffer), lane.credit, frames.MAX_DATA)
                lane.credit -= size
                frames.add_data(memoryview(lane.buffer)[:size], out, self.id, number)
                del lane.buffer[:size]
            elif lane.uncopied and lane.credit:
                size = min(len(lane.uncopied), lane.credit, frames.MAX_DATA)
                lane.credit -= size
                frames.add_data(lane.uncopied[:size], out, self.id, number)
                lane.uncopied = lane.uncopied[size:] or _NOTHING
            if lane.buffer or lane.uncopied:
                waiting = True
                more = more or lane.credit > 0
            elif lane.ending and not lane.ended:
                lane.ended = True
                out += frames.pack(frames.END, self.id, number)
        if self._closing and not waiting:
            self.closed = True
            out += frames.pack(frames.CLOSE, self.id)
        return more

    def _take(self, kind: int, number: int, payload: bytes) -> None:
        if kind == frames.MESSAGE:
            # The host's messages are acted on as they come; only the guest's can pile up.
            flooded = self._multiplexer._is_host and len(self.messages) >= MAX_UNREAD_MESSAGES
            if flooded or len(payload) > MAX_MESSAGE:
                raise Violation("too many messages, or too long a one")
            self.messages.append(plain.decode_record(payload))
        elif kind == frames.CLOSE:
            if not self._ours:
                raise Violation("a channel was closed by the side that opened it")
            self.closed = True
        elif number not in LANES or self._writes(number) != (kind == frames.CREDIT):
            raise Violation(f"a frame went the wrong way on lane {number}")
        else:
            self._take_on_lane(kind, self.lanes[number], payload)
            if self.arrivals is not None and kind == frames.DATA and len(self.arrivals) < _MOST_ARRIVALS:
                self.arrivals.append((number, len(payload)))

    def _take_on_lane(self, kind: int, lane: Lane, payload: bytes) -> None:
        if kind == frames.CREDIT:
            lane.credit += int.from_bytes(payload, "big")
            if lane.credit > WINDOW:
                raise Violation("credit for data that was never sent")
            self._multiplexer._sending[self.id] = self
        elif lane.ended:
            raise Violation("a frame after the end of its lane")
        elif kind == frames.END:
            lane.ended = True
        elif len(payload) > lane.credit:
            raise Violation("more data than the window allows")
        else:
            lane.credit -= len(payload)
            lane.buffer += payload


class Multiplexer:
    """One end of the stream. At most `max_accepted` channels of the peer's may be open at once."""

    def __init__(self, *, is_host: bool, max_accepted: int) -> None:
        self.channels: dict[int, Channel] = {}
        self.paused = False
        self.quiet = False
        self._is_host = is_host
        self.max_accepted = max_accepted
        self._accepted = 0
        self._decoder = frames.StreamDecoder(frames.MAX_DATA if is_host else frames.MAX_REQUEST)
        self._next_id = 1 if is_host else 2
        self._last_peer_id = 0
        self._queued = bytearray()
        self._stream_frames = bytearray()
        self._sending: dict[int, Channel] = {}
        self.on_renew: Callable[[list[Channel]], None] | None = None

    def open(self, request: Request, encoded: bytes | None = None) -> Channel:
        """Open a channel. `encoded` is the request's encoding, if the caller already has it."""
        channel = Channel(self, self._next_id, request, ours=True)
        channel._queue(frames.OPEN, 0, encoded or plain.encode(request, frames.MAX_REQUEST))
        self.channels[channel.id] = channel
        self._next_id += 2
        return channel

    def pause(self) -> None:
        """Go silent. `quiet` turns true when the peer has done the same."""
        self.paused = True
        self._stream_frames += frames.pack(frames.PAUSE)

    def ping(self) -> None:
        """Ask for a sign of life on a new stream, while paused. `quiet` turns true when it comes."""
        self.quiet = False
        self._stream_frames += frames.pack(frames.PING)

    def resume(self) -> None:
        self.paused = self.quiet = False
        self._stream_frames += frames.pack(frames.RESUME)

    def receive(self, data: bytes) -> list[Channel]:
        """Take bytes from the peer. Return the channels that they opened or changed."""
        touched: dict[int, Channel] = {}
        for kind, id, lane, payload in self._decoder.feed(data):
            if kind >= frames.PAUSE:
                self._take_stream_frame(kind)
            elif self.quiet:
                raise Violation("a frame while the stream is paused")
            elif kind == frames.OPEN:
                touched[id] = self._accept(id, payload)
            elif id in self.channels:
                channel = touched[id] = self.channels[id]
                channel._take(kind, lane, payload)
                if channel.closed:
                    self._forget(channel)
            elif id % 2 == self._next_id % 2 or id > self._last_peer_id:
                raise Violation(f"a frame for channel {id}, which is not open")
        return list(touched.values())

    def data_to_send(self) -> tuple[bytearray, list[Channel]]:
        """Return the next bytes for the peer, and the channels whose queues they came from.

        Call it only when the last bytes have gone: that is what bounds the transport's buffer.
        """
        out, self._stream_frames = self._stream_frames, bytearray()
        if self.paused or not (self._queued or self._sending):
            return out, []
        out += self._queued
        self._queued.clear()
        drained = list(self._sending.values())
        for channel in drained:
            if not channel._emit(out):
                del self._sending[channel.id]
            if channel.closed:
                self._forget(channel)
        return out, drained

    def _accept(self, id: int, payload: bytes) -> Channel:
        if id % 2 == self._next_id % 2 or id <= self._last_peer_id:
            raise Violation(f"channel id {id} is not the peer's to open")
        if self._accepted >= self.max_accepted:
            raise Violation(f"the peer may open only {self.max_accepted} channels")
        self._accepted += 1
        self._last_peer_id = id
        channel = self.channels[id] = Channel(self, id, plain.decode_record(payload), ours=False)
        return channel

    def _forget(self, channel: Channel) -> None:
        del self.channels[channel.id]
        self._sending.pop(channel.id, None)
        self._accepted -= not channel._ours

    def _take_stream_frame(self, kind: int) -> None:
        if self._is_host:
            if kind >= frames.RESUME or not self.paused:
                raise Violation("only the host pauses and resumes the stream")
            self.quiet = True
        elif kind == frames.RENEW:
            self._renew()
        else:
            self.paused = self.quiet = kind != frames.RESUME
            if self.paused:
                self._stream_frames += frames.pack(kind)

    def _renew(self) -> None:
        abandoned = list(self.channels.values())
        for channel in abandoned:
            channel.closed = True
            for lane in channel.lanes:
                lane.buffer.clear()
                lane.uncopied = _NOTHING
            self._forget(channel)
        self._queued.clear()
        self._next_id, self._last_peer_id = 2, 0
        self.paused = self.quiet = False
        if self.on_renew:
            self.on_renew(abandoned)
