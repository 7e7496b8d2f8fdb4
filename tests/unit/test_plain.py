import collections
import contextlib
import enum
import struct

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate.shared import Violation, plain

texts = st.text(st.characters())
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(texts, inner),
    max_leaves=8,
)
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@quick
@given(values)
def test_a_value_comes_back_with_its_types(value):
    assert repr(plain.decode(plain.encode(value))) == repr(value)


@quick
@given(values, st.data())
def test_a_cut_or_padded_encoding_is_refused(value, data):
    encoded = plain.encode(value)
    for damaged in (encoded[: data.draw(st.integers(0, len(encoded) - 1))], encoded + b"\0"):
        with pytest.raises(Violation):
            plain.decode(damaged)


@quick
@given(values, st.data())
def test_a_corrupt_encoding_is_refused_or_is_plain_data(value, data):
    encoded = bytearray(plain.encode(value))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(Violation):
        decoded = plain.decode(bytes(encoded))
        assert repr(plain.decode(plain.encode(decoded))) == repr(decoded)


def head(tag, size):
    return struct.pack("!cI", tag, size)


@pytest.mark.parametrize(
    "data",
    [
        head(b"?", 0),
        head(b"l", 2**32 - 1),
        head(b"y", 2**32 - 1),
        head(b"f", 1) + b"x",
        head(b"s", 1) + b"\xff",
        head(b"d", 1) + head(b"n", 0) * 2,
        head(b"l", 1) * 10_000 + head(b"n", 0),
    ],
    ids=["tag", "long list", "long bytes", "float", "text", "key", "depth"],
)
def test_malformed_data(data):
    with pytest.raises(Violation):
        plain.decode(data)


def test_subclasses_and_numpy_scalars_travel_as_their_base():
    value = [enum.IntEnum("Number", "ONE").ONE, collections.Counter("a"), bytearray(b"b"), numpy.int8(2)]
    assert repr(plain.decode(plain.encode(value))) == "[1, {'a': 1}, b'b', 2]"


@pytest.mark.parametrize("value", [{1}, {1: 2}, 1j, numpy.ones(1), numpy.datetime64(1, "ns"), [object()]])
def test_what_is_not_plain(value):
    with pytest.raises(plain.NotPlain):
        plain.encode(value)


def test_both_sides_agree_on_the_depth():
    value = None
    for _ in range(plain.MAX_DEPTH):
        value = [value]
    assert plain.decode(plain.encode(value)) == value
    with pytest.raises(plain.NotPlain, match="nested"):
        plain.encode([value])


def test_the_limit_stops_a_value_that_would_explode():
    value = "x"
    for _ in range(60):
        value = [value, value]
    with pytest.raises(plain.TooLarge):
        plain.encode(value, 10_000)
    assert len(plain.encode(b"12345", 10)) == 10


def test_records_and_fields_are_checked_by_exact_type():
    assert plain.field({"a": 1}, "a", int) == 1
    assert plain.field({}, "a", int, type(None)) is None
    for record in ({"a": True}, {}, [1]):
        with pytest.raises(Violation):
            plain.field(record, "a", int)
    with pytest.raises(Violation):
        plain.decode_record(plain.encode([]))
