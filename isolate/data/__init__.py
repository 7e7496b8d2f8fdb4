"""Data as bytes: plain data, dates and the like, NumPy arrays, and pandas and Polars frames.

Both sides of the wall run this package, so it keeps to Python 3.8. It is not part of the guest agent: a
call that needs it brings it along. Neither side trusts the other's bytes.
"""

from ..shared.plain import limit_for
from .codec import Encoded, decode, encode
from .reader import Unavailable
from .writer import NotData, TooLarge

__all__ = ["Encoded", "NotData", "TooLarge", "Unavailable", "decode", "encode", "limit_for"]
