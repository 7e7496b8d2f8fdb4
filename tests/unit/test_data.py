import datetime as dt
import decimal
import os
import struct
import sys
import time
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil import tz

from isolate import data
from isolate.data import reader
from isolate.shared import Violation, plain
from tests.host import memory_below
from tests.support import samples
from tools.fuzz.data import packed

LIMIT = data.limit_for(0)
SEEDS = 30 * int(os.environ.get("ISOLATE_TEST_SEEDS", "2"))


def crossed(value):
    return data.decode(bytes(data.encode(value, LIMIT)), LIMIT)


@pytest.mark.filterwarnings("error")
def test_random_data_comes_back_the_same():
    for seed in range(SEEDS):
        print("seed", seed)
        value = samples.value(seed)
        samples.assert_same(crossed(value), value)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.astype({"n": "Int64"}),
        lambda frame: frame.assign(c=frame.c.cat.as_ordered()),
        lambda frame: frame.assign(o=[None, None]),
        lambda frame: frame.tz_convert("UTC"),
        lambda frame: frame.set_axis(pd.DatetimeIndex(frame.index, freq=None)),
    ],
)
def test_the_comparison_sees_small_differences(change):
    index = pd.date_range("2024-01-01", periods=2, tz="Europe/Paris")
    frame = pd.DataFrame({"n": [1, 2], "c": pd.Categorical(["a", "b"]), "o": [None, pd.NA]}, index)
    with pytest.raises(AssertionError):
        samples.assert_same(change(frame), frame)


@pytest.mark.parametrize("zone", [zoneinfo.ZoneInfo("Europe/Paris"), tz.gettz("Europe/Paris")])
@pytest.mark.parametrize("fold", [0, 1])
def test_the_hour_that_repeats_keeps_its_offset(zone, fold):
    moment = crossed(dt.datetime(2024, 10, 27, 2, 30, tzinfo=zone, fold=fold))
    assert (moment.tzinfo.key, moment.isoformat()) == ("Europe/Paris", f"2024-10-27T02:30:00+0{2 - fold}:00")


@pytest.mark.filterwarnings("error")
def test_a_frame_that_has_crossed_can_be_edited():
    for width in (3, 200):
        frame = crossed(pd.DataFrame(np.zeros((2, width))))
        frame.iloc[0, 1], frame["new"] = 5.0, 1
        assert frame.sum().sum() == 7


def test_polars_does_without_numpy(monkeypatch):
    frame = pl.DataFrame({"n": [1, None], "b": [True, None], "day": [dt.date(2024, 1, 1), None]})
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert crossed(frame).equals(frame)


@pytest.mark.parametrize(
    ("value", "missing"), [(np.zeros(1), "numpy"), (pd.Series([1]), "pandas"), (pl.Series([1]), "polars")]
)
def test_a_missing_library_is_named(monkeypatch, value, missing):
    encoded, number = data.encode(value, LIMIT), data.encode(np.int8(3), LIMIT)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(data.Unavailable, match=f"Install {missing}"):
        data.decode(encoded, LIMIT)
    assert data.decode(number, LIMIT) == 3


def loop():
    members = [dt.date.max]
    members.append(members)
    return members


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, (object(),)]}, "v['a'][1][0] is of type object, which is not data"),
        ({range(1): 1}, "v (its key 0) is of type range"),
        (pd.DataFrame({"o": ["a", decimal]}), "v['o'][1] is of type module"),
        (pd.Series([1], [len]), "v.index[0] is of type builtin_function_or_method"),
        (pd.DataFrame({"s": pd.arrays.SparseArray([1])}), "v['s'] has the dtype Sparse[int64, 0]"),
        (pl.DataFrame({"o": [object()]}), "v['o'] has the dtype Object"),
        ([np.zeros(1, "i4,f4")], "v[0] has the dtype [("),
        (dt.time(tzinfo=tz.tzstr("EST5EDT")), "v has a time zone of type dateutil.tz.tz.tzstr"),
        (loop(), "or contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_cross_is_named(value, message):
    with pytest.raises(data.NotData) as raised:
        data.encode(value, LIMIT, "v")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.broadcast_to(0.0, 2**36),
        lambda: np.empty((2**40, 0)),
        lambda: pd.DataFrame(index=pd.RangeIndex(2**40)),
        lambda: pd.Series(["x" * 2**20] * 100, dtype=object),
        lambda: [[[None] * 1000] * 1000] * 1000,
    ],
)
def test_too_much_is_refused_before_it_is_copied(make):
    value = make()
    with memory_below(16 * 2**20), pytest.raises(data.TooLarge, match=r"^value (is larger|has more) than"):
        data.encode(value, LIMIT)


def test_the_reader_takes_whatever_the_writer_lets_through():
    for seed in range(5):
        value, low, high = samples.value(seed), 0, 2**20
        while high - low > 1:
            try:
                encoded, high = data.encode(value, (low + high) // 2), (low + high) // 2
            except data.TooLarge:
                low = (low + high) // 2
        samples.assert_same(data.decode(encoded, high), value)


TWO = ("array", "<i8", [2], 0)
CELL = ("cells", 0, 1, [])


def rows(count):
    return "range index", 0, count, 1, None


def series(column, count=2):
    return "pandas series", column, None, rows(count), {}


FORGED = {
    "a short column": (TWO, bytes(8)),
    "a long column": (TWO, bytes(24)),
    "pointers": (("array", "|O", [1], 0), bytes(8)),
    "pointers in a record": (("array", "i4,O", [1], 0), bytes(12)),
    "pointers to text": (("array", "T", [1], 0), bytes(16)),
    "a pointer as a scalar": (("scalar", "|O", bytes(8)),),
    "a huge shape": (("array", "<f8", [2**40, 2**20], 0), bytes(8)),
    "a huge empty shape": (("array", "<f8", [2**40, 0], 0), b""),
    "a huge shape of objects": (("objects", [2**40], CELL), b"\0", b"a"),
    "a negative shape": (("array", "<f8", [-1, -1], 0), bytes(8)),
    "items of no size": (("array", "|S0", [2**40], 0), b""),
    "no character": (("array", "<U1", [1], 0), b"\xff" * 4),
    "no boolean": (("array", "|b1", [1], 0), b"\2"),
    "one column twice": ([TWO, TWO], bytes(16)),
    "no such column": (TWO,),
    "more text than cells": (("objects", [1], CELL), b"\0", b"\0" * 10**6),
    "text that is not UTF-8": (("objects", [1], CELL), b"\0", b"\xff"),
    "too many cells": (("objects", [2**21], CELL), b"\1" * 2**21, b""),
    "too much outside columns": (bytes(LIMIT // 4),),
    "too much wide text": (("objects", [1], CELL), b"\0", "é".encode() * (LIMIT // 6)),
    "a huge index": (("pandas frame", [], rows(0), rows(2**40), {}),),
    "fewer rows than the index": (series(("numpy", TWO), 3), bytes(16)),
    "a code with no category": (series(("categorical", TWO, rows(1), False)), struct.pack("<2q", 0, 1)),
    "a short mask": (series(("nullable", TWO, ("array", "|b1", [1], 1))), bytes(16), b"\0"),
    "a path as a zone": (("time", "00:00", 0, "../../canary"),),
    "a path for dateutil": (series(("zoned", ("array", "<M8[s]", [2], 0), "dateutil/canary")), bytes(16)),
    "any class as a frequency": (("period", 0, ("offset", "__class__", 1, False, {})),),
    "a Polars column of objects": (("polars series", "a", ("numbers", "Object", 1, 0), None), bytes(8)),
    "a short Polars column": (("polars series", "a", ("numbers", "Int64", 2**40, 0), None), bytes(8)),
    "a list as a key": (("set", [[]]),),
    "an unknown kind": (("pickle", b"."),),
    "a missing field": (("date",),),
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forgery_is_refused_before_anything_is_allocated(name):
    message = bytearray(packed(*FORGED[name]))
    with memory_below(2**20 + 2 * len(message)), pytest.raises(Violation):
        data.decode(message, LIMIT)


@pytest.mark.parametrize(
    ("count", "settings", "why"),
    [
        (1, {"years": 1, "hours": -365 * 24 + 1}, "more steps"),
        (2**40, {"months": 0}, "too long"),
    ],
)
def test_a_forged_frequency_does_not_hold_up_the_reader(count, settings, why):
    offset = "offset", "DateOffset", count, False, settings
    index = "index", ("numpy", ("array", "<M8[s]", [100], 0)), None, offset
    with pytest.raises(data.Unavailable, match=why):
        data.decode(packed(index, np.arange(100).tobytes()), LIMIT)


def test_only_frequencies_that_pandas_cannot_infer_count_as_slow(monkeypatch):
    monkeypatch.setattr(reader, "_MOST_STEPS", 30)
    slow = pd.date_range("2023-01-31", periods=20, freq=pd.DateOffset(months=1))
    for index in slow, slow[:1], pd.date_range("2023-01-31", periods=500, freq="B"):
        assert crossed(index).freq == index.freq
    with pytest.raises(data.Unavailable, match=r"too long.*Set it to None"):
        crossed([slow, slow])


def test_a_date_that_polars_could_not_print_is_refused():
    with pytest.raises(data.Unavailable, match="years away"):
        crossed(pl.Series([2**31 - 1], dtype=pl.Date))


def test_the_forgeries_are_near_to_sound_data():
    assert list(data.decode(packed(series(("numpy", TWO)), bytes(16)), LIMIT)) == [0, 0]


def test_data_that_is_cut_extended_or_of_another_version_is_refused():
    whole = bytes(data.encode([np.arange(3), "a"], LIMIT))
    cut = (whole[:size] for size in range(len(whole)))
    for message in (*cut, whole + bytes(16), b"ISD\2" + whole[4:], plain.encode(1)):
        with pytest.raises(Violation):
            data.decode(message, LIMIT)


@pytest.mark.skipif(time.get_clock_info("thread_time").resolution > 1e-3, reason="the CPU clock is coarse")
def test_keys_that_all_collide_do_not_hold_up_the_reader(monkeypatch):
    monkeypatch.setattr(reader, "_TIME_FOR_TABLES", 0.0)
    monkeypatch.setattr(reader, "_TIME_PER_KEY", 5e-6)
    assert len(data.decode(packed(("set", list(range(20_000)))), LIMIT)) == 20_000
    with pytest.raises(data.Unavailable, match="collide"):
        data.decode(packed(("set", [n * sys.hash_info.modulus for n in range(20_000)])), LIMIT)


@pytest.mark.skipif(time.get_clock_info("thread_time").resolution > 1e-3, reason="the CPU clock is coarse")
def test_levels_that_all_collide_do_not_hold_up_the_reader(monkeypatch):
    def with_level(step):
        level = pd.Index([n * step for n in range(20_000)], object)
        return pd.MultiIndex([level], [[0]], verify_integrity=False)

    monkeypatch.setattr(reader, "_TIME_FOR_TABLES", 0.05)
    monkeypatch.setattr(reader, "_TIME_PER_KEY", 5e-6)
    assert len(crossed(with_level(1)).levels[0]) == 20_000
    with pytest.raises(data.Unavailable, match="collide"):
        crossed(with_level(sys.hash_info.modulus))
