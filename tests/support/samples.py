"""Seeded random data of every kind, and a strict comparison. The file also runs in other Pythons."""

import datetime as dt
import decimal
import math
import random
import uuid

import numpy as np
import pandas as pd

ZONES = ["UTC", "Europe/Paris", "America/Argentina/Buenos_Aires", dt.timezone(dt.timedelta(hours=-5.5))]
WORDS = ["", "a", "naïve", "日本語", "😀", "nul\0inside", "line\r\nbreak", "None", "nan"]
NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex128".split()  # noqa: SIM905


def with_gaps(rng, values, gap=None):
    return [gap if rng.random() < 0.25 else value for value in values]


def numbers(rng, rows, dtype):
    if dtype == "bool":
        return np.array(rng.choices([False, True], k=rows), dtype)
    if np.dtype(dtype).kind in "iu":
        bounds = np.iinfo(dtype)
        return np.array(rng.choices([bounds.min, bounds.max, 0, 7], k=rows), dtype)
    return np.array(rng.choices([math.nan, math.inf, -0.0, rng.random(), 2.0], k=rows), dtype)


def moments(rng, rows):
    stamps = np.array([rng.randrange(-(10**18), 2 * 10**18) for _ in range(rows)], "M8[ns]")
    return pd.DatetimeIndex(with_gaps(rng, stamps), dtype="M8[ns]")


def scalar(rng):
    moment = dt.datetime(2000, 1, 1) + dt.timedelta(seconds=rng.uniform(0, 1e9))
    return rng.choice(
        [
            *(None, True, 2**70, -1.5, math.nan, b"\xff", rng.choice(WORDS), 1 - 2j),
            *(
                moment,
                moment.date(),
                moment.time(),
                moment.replace(tzinfo=ZONES[-1]),
                moment - dt.datetime.max,
            ),
            *(decimal.Decimal(f"{rng.randrange(999)}.10"), uuid.UUID(int=rng.getrandbits(128))),
            *(np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), np.datetime64("2024-02", "M")),
            *(pd.NA, pd.NaT, pd.Timedelta(1), pd.Period("2024Q2"), pd.Interval(1, 2.5, "left")),
            pd.Timestamp(rng.randrange(10**18), tz=rng.choice([None, *ZONES])),
        ]
    )


def _objects(values):
    return pd.Series(values, dtype=object)


COLUMNS = {
    "number": lambda rng, rows: numbers(rng, rows, rng.choice(NUMBERS)),
    "naive": moments,
    "zoned": lambda rng, rows: moments(rng, rows).tz_localize("UTC").tz_convert(rng.choice(ZONES)),
    "duration": lambda rng, rows: moments(rng, rows) - pd.Timestamp(0),
    "period": lambda rng, rows: moments(rng, rows).to_period(rng.choice(["M", "D", "Q-NOV", "W-TUE", "min"])),
    "nullable": lambda rng, rows: pd.array(
        with_gaps(rng, rng.choices([0, 1], k=rows)), rng.choice(["Int8", "UInt64", "Float32", "boolean"])
    ),
    "text": lambda rng, rows: pd.Series(with_gaps(rng, rng.choices(WORDS, k=rows)), dtype="str"),
    "string": lambda rng, rows: pd.array(with_gaps(rng, rng.choices(WORDS, k=rows)), "string"),
    "object text": lambda rng, rows: _objects(with_gaps(rng, rng.choices(WORDS, k=rows), math.nan)),
    "object dates": lambda rng, rows: _objects([dt.datetime(2024, 1, 1 + n) for n in range(rows)]),
    "object": lambda rng, rows: _objects([scalar(rng) for _ in range(rows)]),
    "category": lambda rng, rows: pd.Categorical(
        with_gaps(rng, rng.choices("bac", k=rows)), list("cbaz"), rng.random() < 0.5
    ),
    "bins": lambda rng, rows: pd.cut(np.array([rng.random() for _ in range(rows)]), [0, 0.3, 0.8]),
    "interval": lambda rng, rows: pd.interval_range(0, periods=rows, closed="both"),
}
FREQUENCIES = ["D", "B", "MS", "W-TUE", "15min", pd.offsets.QuarterEnd(2), pd.DateOffset(months=2)]


def index(rng, rows):
    name = rng.choice([None, "key", 3, ("a", 1)])
    kind = rng.choice(["range", "regular", "multi", "column"])
    if kind == "range":
        return pd.RangeIndex(5, 5 - 2 * rows, -2, name=name)
    if kind == "regular":
        frequency, zone = rng.choice(FREQUENCIES), rng.choice([None, *ZONES])
        return pd.date_range("2024-03-29", periods=rows, freq=frequency, tz=zone, name=name)
    if kind == "multi":
        levels = [
            COLUMNS[each](rng, rows) for each in rng.sample(["zoned", "category", "nullable", "text"], 2)
        ]
        return pd.MultiIndex.from_arrays(levels, names=[name, "second"])
    values = pd.Series(COLUMNS[rng.choice(sorted(COLUMNS))](rng, rows))
    return pd.Index(values, dtype=object if values.dtype == object else None, name=name)


def frame(rng):
    rows, kinds = rng.choice([0, 1, 9]), rng.sample(sorted(COLUMNS), rng.choice([0, 1, 5]))
    made = pd.DataFrame({kind: COLUMNS[kind](rng, rows) for kind in kinds}, pd.RangeIndex(rows))
    made.index, made.columns = index(rng, rows), index(rng, len(kinds))
    made.attrs = rng.choice([{}, {"as of": dt.date(2024, 1, 1)}])
    return made


def series(rng):
    made = pd.Series(COLUMNS[rng.choice(sorted(COLUMNS))](rng, 6), name=rng.choice([None, "n", (1, "b")]))
    made.index = index(rng, 6)
    return made


def array(rng):
    flat = numbers(rng, 24, rng.choice(NUMBERS))
    return rng.choice(
        [
            *(flat[::-2], flat.reshape(2, 3, 4).T, flat[:0].reshape(3, 0), flat[:1].reshape(())),
            *(np.array(WORDS), np.array([b"a", b"\xff\0b"]), np.arange(3, dtype=">i4"), np.ones(2, "f2")),
            *(np.array([1, 2], "m8[3h]"), np.array([[scalar(rng)], [{1}]], object)),
            np.ma.masked_array([1, 2], [True, False]),
        ]
    )


def polars_frame(rng):
    import polars as pl

    rows = rng.choice([0, 1, 9])
    choices = [
        *((kind, [0, 1, 127]) for kind in (pl.Int8, pl.UInt16, pl.Int64, pl.UInt64)),
        *((kind, [0.5, math.nan]) for kind in (pl.Float32, pl.Float64)),
        *((kind, WORDS) for kind in (pl.String, pl.Categorical, pl.Enum([*WORDS, "unused"]))),
        *(
            (kind, [1, 10**12])
            for kind in (pl.Datetime("ns", "Europe/Paris"), pl.Datetime, pl.Duration("ms"))
        ),
        (pl.Boolean, [True, False]),
        (pl.Date, [dt.date(1900, 1, 1)]),
        (pl.Time, [dt.time(23, 59, 1, 5)]),
        (pl.Binary, [b"", b"\xff\0"]),
        (pl.Null, [None]),
        (pl.Decimal(20, 2), [decimal.Decimal("-123456789012345678.90")]),
        (pl.List(pl.List(pl.String)), [[], [None], [["a", None], []]]),
        (pl.Struct({"a": pl.Int8, "b": pl.List(pl.Date)}), [{"a": None, "b": [dt.date(2024, 1, 1)]}]),
    ]
    columns = [
        pl.Series(f"column {n}", with_gaps(rng, rng.choices(values, k=rows)), dtype)
        for n, (dtype, values) in enumerate(rng.sample(choices, 6))
    ]
    return pl.DataFrame([*columns, pl.Series("fixed", [[1, None]] * rows, pl.Array(pl.Int32, 2))])


def value(seed, makers=(frame, series, array, polars_frame, scalar)):
    rng = random.Random(seed)
    keys = {1: {2, "b"}, (dt.date(2024, 1, 1), None): frozenset([(1, 2)]), "tuple": ("tuple",)}
    return {"parts": [make(rng) for make in makers], "keys": keys}


def assert_same(got, expected):
    assert type(got) is type(expected), (got, expected)
    if isinstance(expected, (pd.DataFrame, pd.Series)):
        assert_same([got.axes, got.attrs, got.shape], [expected.axes, expected.attrs, expected.shape])
        if expected.ndim == 2:
            assert_same(*([column.rename(None) for _, column in each.items()] for each in (got, expected)))
        else:
            assert got.dtype == expected.dtype
            assert_same([got.name, *got], [expected.name, *expected])
    elif isinstance(expected, pd.Index):
        assert got.dtype == expected.dtype
        assert getattr(got, "freq", None) == getattr(expected, "freq", None)
        assert_same(
            [*got.names, *got, *getattr(got, "levels", ())],
            [*expected.names, *expected, *getattr(expected, "levels", ())],
        )
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape, got.flags.writeable) == (expected.dtype, expected.shape, True)
        assert_same(got.tolist(), expected.tolist())
    elif type(expected).__module__.startswith("polars"):
        from polars.testing import assert_frame_equal

        assert_frame_equal(got, expected, check_exact=True)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for place, member in enumerate(expected):
            assert_same(got[place], member)
    elif isinstance(expected, (set, frozenset)):
        assert got == expected
    else:
        assert repr(got) == repr(expected), (got, expected)
