from hypothesis import given, settings
from hypothesis import strategies as st

from isolate.session.calls.exchange import Capture
from isolate.session.drivers.in_thread import run_blocking
from tests import host


def fill(capture, chunks):
    for chunk in chunks:
        run_blocking(capture.take(chunk))
    run_blocking(capture.take(b""))
    return capture


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.binary(min_size=1) | st.binary(min_size=1).map(lambda part: part * 600)), st.integers(1, 5000)
)
def test_it_keeps_the_head_and_the_tail_and_passes_on_everything(chunks, limit):
    heard, whole = [], b"".join(chunks)
    capture = fill(Capture(limit, heard.append), chunks)
    assert capture.truncated == (len(whole) > limit)
    ends = whole[: limit // 2] + whole[limit // 2 - limit :]
    assert capture.value() == (ends if len(whole) > limit else whole)
    assert "".join(heard) == whole.decode(errors="replace")
    assert "" not in heard


def test_exactly_the_limit_is_not_truncated():
    assert not fill(Capture(3), [b"abc"]).truncated
    assert fill(Capture(3), [b"abc", b"d"]).value() == b"acd"


def test_tiny_chunks_take_no_more_room_than_large_ones():
    """In a program of its own, since tracemalloc also counts what other tests' threads allocate."""
    script = """
        import tracemalloc
        from tests.unit.test_capture import Capture, fill
        tracemalloc.start()
        fill(Capture(10_000), (b"%02d" % (n % 100) for n in range(20_000)))
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(host.output_of(None, script)) < 30_000
