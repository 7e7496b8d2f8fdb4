import contextlib
import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate.shared import Violation, frames, plain
from isolate.shared.frames import CLOSE, CREDIT, DATA, END, MESSAGE, OPEN, PAUSE, PING, RENEW, RESUME, pack
from isolate.shared.multiplexer import (
    MAX_MESSAGE,
    MAX_UNREAD_MESSAGES,
    STDERR,
    STDIN,
    STDOUT,
    WINDOW,
    Multiplexer,
)

RECORD = plain.encode({})
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


class Pair:
    """Both ends, joined by a stream that delivers `step` bytes at a time."""

    def __init__(self, step=2**30):
        self.host = Multiplexer(is_host=True, max_accepted=1)
        self.guest = Multiplexer(is_host=False, max_accepted=100)
        self._step = step

    def carry(self, sender, receiver):
        data = sender.data_to_send()[0]
        for at in range(0, len(data), self._step):
            receiver.receive(data[at : at + self._step])
        return len(data)

    def settle(self):
        while self.carry(self.host, self.guest) + self.carry(self.guest, self.host):
            pass

    def open(self):
        ours = self.host.open({"op": "test"})
        self.settle()
        return ours, self.guest.channels[ours.id]


@quick
@given(
    st.lists(
        st.tuples(st.integers(OPEN, RESUME), st.integers(0, 2**32 - 1), st.integers(0, 255), st.binary())
    ),
    st.integers(1, 30),
)
def test_frames_survive_any_splitting(sent, step):
    stream, decoder = b"".join(pack(*frame) for frame in sent), frames.Decoder(frames.MAX_DATA)
    pieces = (stream[at : at + step] for at in range(0, len(stream), step))
    assert [frame for piece in pieces for frame in decoder.feed(piece)] == sent


@pytest.mark.parametrize("header", [pack(0), pack(RENEW + 1), pack(DATA, payload=bytes(101))[:10]])
def test_a_bad_frame_is_refused_at_its_header(header):
    with pytest.raises(Violation):
        frames.Decoder(100).feed(header)


def test_a_whole_call_a_byte_at_a_time():
    pair = Pair(step=1)
    ours, theirs = pair.open()
    ours.write(STDIN, b"in")
    ours.end(STDIN)
    ours.send({"stop": True})
    pair.settle()
    assert (theirs.request, theirs.messages) == ({"op": "test"}, [{"stop": True}])
    assert (theirs.read(STDIN), theirs.lanes[STDIN].ended) == (b"in", True)
    theirs.write(STDOUT, b"out")
    theirs.write(STDERR, b"err")
    theirs.close()
    pair.settle()
    assert (ours.read(STDOUT), ours.read(STDERR), ours.closed) == (b"out", b"err", True)
    assert pair.host.channels == pair.guest.channels == {}


def test_a_stalled_lane_holds_up_only_its_own_close():
    pair = Pair()
    (stalled, flood), (other, trickle) = pair.open(), pair.open()
    flood.write(STDOUT, bytes(2 * WINDOW + 1))
    flood.write(STDERR, b"beside")
    flood.close()
    trickle.write(STDOUT, b"other")
    pair.settle()
    assert (stalled.read(STDERR), other.read(STDOUT)) == (b"beside", b"other")
    for size in (WINDOW, WINDOW):
        assert not stalled.closed
        assert len(stalled.read(STDOUT)) == size
        pair.settle()
    assert (stalled.read(STDOUT), stalled.closed) == (b"\0", True)


@quick
@given(st.lists(st.tuples(st.sampled_from(["write", "read", "up", "down", "pause"]), st.integers(0, WINDOW))))
def test_any_schedule_delivers_all_in_order_within_the_window(schedule):
    pair = Pair()
    ours, theirs = pair.open()
    sent, received = bytearray(), bytearray()
    for number, (action, size) in enumerate(schedule):
        if action == "write":
            sent += bytes([number % 256]) * size
            theirs.write(STDOUT, bytes([number % 256]) * size)
        elif action == "read":
            received += ours.read(STDOUT)
        elif action == "pause":
            pair.host.pause()
            pair.settle()
            assert pair.host.quiet
            pair.host.resume()
        else:
            pair.carry(*((pair.guest, pair.host) if action == "up" else (pair.host, pair.guest)))
        assert len(ours.lanes[STDOUT].buffer) <= WINDOW
    theirs.close()
    for _ in range(len(schedule) + 2):
        pair.settle()
        received += ours.read(STDOUT)
    assert ours.closed
    assert received == sent


def test_frames_that_cross_a_close_are_dropped():
    pair = Pair()
    ours, theirs = pair.open()
    theirs.close()
    in_flight = pair.guest.data_to_send()[0]
    ours.write(STDIN, b"late")
    pair.carry(pair.host, pair.guest)
    pair.host.receive(in_flight)
    assert (ours.closed, theirs.read(STDIN)) == (True, b"")


def test_the_guest_can_open_a_channel_and_closing_it_makes_room():
    pair = Pair()
    for _ in range(2):
        call = pair.guest.open({"op": "tool"})
        pair.settle()
        pair.host.channels[call.id].write(STDOUT, b"answer")
        pair.host.channels[call.id].close()
        pair.settle()
        assert (call.read(STDOUT), call.closed) == (b"answer", True)


def test_nothing_is_sent_while_paused_and_nothing_is_lost():
    pair = Pair(step=1)
    ours, theirs = pair.open()
    pair.host.pause()
    pair.settle()
    ours.write(STDIN, b"in")
    theirs.write(STDOUT, b"out")
    assert pair.host.data_to_send()[0] == pair.guest.data_to_send()[0] == b""
    pair.host.ping()
    assert not pair.host.quiet
    pair.settle()
    assert pair.host.quiet
    pair.host.resume()
    pair.settle()
    assert (theirs.read(STDIN), ours.read(STDOUT)) == (b"in", b"out")


def test_a_renewed_guest_tells_its_new_host_nothing_of_the_old_channels():
    pair, abandoned = Pair(), []
    _, old = pair.open()
    pair.host.pause()
    pair.settle()
    old.write(STDOUT, b"for the original")
    old.send({})
    pair.host, pair.guest.on_renew = Pair().host, abandoned.extend
    pair.guest.receive(pack(RENEW))
    ours, theirs = pair.open()
    for channel, data in ((old, b"late"), (theirs, b"new")):
        channel.write(STDOUT, data)
    pair.settle()
    assert (abandoned, ours.id, ours.read(STDOUT), ours.messages) == ([old], old.id, b"new", [])


VIOLATIONS = {
    "a renewal": pack(RENEW),
    "unopened channel": pack(DATA, 3, STDOUT),
    "after the close": pack(CLOSE, 1) + pack(DATA, 1, STDOUT),
    "after the end": pack(END, 1, STDOUT) + pack(DATA, 1, STDOUT),
    "wrong way": pack(DATA, 1, STDIN),
    "no such lane": pack(DATA, 1, 8),
    "past the window": pack(DATA, 1, STDOUT, bytes(frames.MAX_DATA)) * 5,
    "unearned credit": pack(CREDIT, 1, STDIN, b"\1"),
    "long message": pack(MESSAGE, 1, 0, plain.encode({"a": bytes(MAX_MESSAGE)})),
    "many messages": pack(MESSAGE, 1, 0, RECORD) * (MAX_UNREAD_MESSAGES + 1),
    "the host's id": pack(OPEN, 3, 0, RECORD),
    "many channels": pack(OPEN, 2, 0, RECORD) + pack(OPEN, 4, 0, RECORD),
    "closing its own": pack(OPEN, 2, 0, RECORD) + pack(CLOSE, 2),
    "pause": pack(PAUSE),
    "ping": pack(PING),
    "resume": pack(RESUME),
}


@pytest.mark.parametrize("name", VIOLATIONS)
def test_violations(name):
    pair = Pair()
    pair.open()
    with pytest.raises(Violation):
        pair.host.receive(VIOLATIONS[name])


def test_a_frame_after_going_quiet_is_a_violation():
    pair = Pair()
    pair.open()
    pair.host.pause()
    with pytest.raises(Violation, match="paused"):
        pair.host.receive(pack(PAUSE) + pack(DATA, 1, STDOUT, b"x"))


@quick
@given(
    st.lists(
        st.tuples(
            st.integers(OPEN, RESUME), st.integers(0, 3), st.integers(0, 4), st.just(RECORD) | st.binary()
        )
    )
)
def test_arbitrary_frames_cause_nothing_worse_than_a_violation(sent):
    pair = Pair()
    pair.open()
    for frame in sent:
        with contextlib.suppress(Violation):
            pair.host.receive(pack(*frame))
        pair.host.data_to_send()
    assert len(pair.host.channels) <= 2


@quick
@given(
    st.lists(st.sampled_from([1, 100, 16383, 16384, 70_000, frames.MAX_DATA]), max_size=6),
    st.lists(st.sampled_from([1, 9, 10, 16384, 16393, 100_000, 300_000]), min_size=1),
)
def test_bulk_is_the_same_and_in_order_however_the_stream_is_cut(sizes, cuts):
    sent = []
    for number, size in enumerate(sizes):
        sent += [(DATA, number, STDOUT, os.urandom(size)), *[(MESSAGE, number, 0, RECORD)] * (number % 2)]
    stream, decoder = b"".join(pack(*frame) for frame in sent), frames.StreamDecoder(frames.MAX_DATA)
    steps, pieces = itertools.cycle([*cuts, 20_000]), []
    while stream:
        step = next(steps)
        pieces += decoder.feed(stream[:step])
        stream = stream[step:]
    groups = itertools.groupby(pieces, lambda piece: piece[:3])
    assert [(*head, b"".join(piece[3] for piece in group)) for head, group in groups] == sent


def test_bulk_past_the_cap_is_refused():
    with pytest.raises(Violation, match="exceeds the cap"):
        frames.StreamDecoder(frames.MAX_DATA).feed(pack(DATA, 1, STDOUT, bytes(frames.MAX_DATA + 1)))


def test_the_last_write_and_a_slow_taker_keep_to_the_window():
    pair, data, taken = Pair(100_000), os.urandom(3 * WINDOW), bytearray()
    ours, theirs = pair.open()
    lane = theirs.lanes[STDIN]
    ours.write(STDIN, b"first")
    ours.write_last(STDIN, data)

    def take_a_little(piece):
        if len(taken) >= room:
            raise BlockingIOError
        taken.extend(piece[:50_000])
        return len(piece[:50_000])

    while not lane.ended or lane.buffer or lane.uncopied:
        room = len(taken) + 200_000
        pair.settle()
        assert len(lane.buffer) + len(lane.uncopied) <= WINDOW
        with contextlib.suppress(BlockingIOError):
            theirs.pass_on(STDIN, take_a_little)
    assert taken == b"first" + data
