"""What the caller and the watchdog tell each other of one sandbox. Each field has one writer at a time."""

from __future__ import annotations

import ctypes

MOST_SLOTS = 16384
_LONGEST_MESSAGE = 200


class Slot(ctypes.Structure):
    """Times are on the monotonic clock, which the two share."""

    # The caller writes these.
    is_taken: bool  # but the watchdog clears it, once it will not write here again
    calls: int  # under way
    deadline: float  # the earliest time by which the caller has to act on one of them
    lifetime_end: float
    checkpoints: int  # counts beginnings and ends, so it is odd during one
    kills_passed_on: int  # how many of `kills_wanted` the guest agent has been asked for,
    kills_answered: int  # and has answered

    # The watchdog writes these.
    kills: int  # of processes, for memory
    kills_wanted: int  # those of them that only the guest agent can carry out
    is_ended: bool  # it is set last
    reason: bytes
    message: bytes

    _fields_ = (
        *((name, ctypes.c_double) for name in ("deadline", "lifetime_end")),
        *((name, ctypes.c_uint32) for name in ("calls", "checkpoints", "kills_passed_on", "kills_answered")),
        *((name, ctypes.c_uint32) for name in ("kills", "kills_wanted")),
        *((name, ctypes.c_bool) for name in ("is_taken", "is_ended")),
        ("reason", ctypes.c_char * 14),
        ("message", ctypes.c_char * _LONGEST_MESSAGE),
    )

    def end(self, reason: str, why: str) -> None:
        if not self.is_ended:
            self.reason = reason.encode()
            self.message = why.encode(errors="replace")[:_LONGEST_MESSAGE]
            self.is_ended = True


SLOT_SIZE = ctypes.sizeof(Slot)
