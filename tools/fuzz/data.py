"""The codec for data, as a target."""

import contextlib
import struct
import warnings

from isolate import data
from isolate.shared import Violation, plain

LIMIT = 1 << 20


def packed(tree, *buffers):
    """Lay out any tree and buffers, sound or not."""
    head, sizes = plain.encode(tree), plain.encode([len(buffer) for buffer in buffers])
    parts = (struct.pack("!4sII", b"ISD\1", len(head), len(sizes)) + head + sizes, *buffers)
    return b"".join(part + bytes(-len(part) % 16) for part in parts)


def seeds():
    from tests.support import samples

    makers = (samples.frame, samples.series, samples.array, samples.polars_frame, samples.scalar)
    return [bytes(data.encode(samples.value(seed, [make]), LIMIT)) for seed in (1, 7) for make in makers]


def check(message):
    """What is accepted can be walked through from end to end, with no crash in a library's native code."""
    with contextlib.suppress(Violation, data.Unavailable), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = data.decode(message, LIMIT)
        with contextlib.suppress(data.NotData):
            assert len(data.encode(value, LIMIT)) <= LIMIT
