"""Points in a piece of work: each entry to a Python function, and each return from a built-in one.

Those are where Python runs a signal's handler. Counting them, unlike a timer, does not depend on the load.
"""

import contextlib
import os
import random
import sys

SEED = os.environ.get("ISOLATE_TEST_SEED", "0")


class Point:
    """In a `with` block, calls `strike` at the point `number`, and at later ones while it returns False."""

    def __init__(self, number=-1, strike=None):
        self.passed, self.struck, self._number, self._strike = 0, False, number, strike

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, *exception):
        sys.setprofile(None)

    def _count(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.passed += 1
            if self.passed == self._number:
                self.struck = True  # first, since `strike` may raise
                if self._strike() is False:
                    self.struck, self._number = False, self._number + max(25, self._number // 8)


def spread(count, rounds):
    """One random point from each of `rounds` equal stretches of `count`."""
    chance = random.Random(SEED)
    return [1 + int((stretch + chance.random()) * count / rounds) for stretch in range(rounds)]


@contextlib.contextmanager
def naming(number):
    try:
        yield
    except BaseException as error:
        error.add_note(f"At point {number}, with ISOLATE_TEST_SEED={SEED}")
        raise
