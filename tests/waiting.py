"""Time in tests. ISOLATE_TEST_SLOWDOWN stretches it, for emulated machines."""

import os
import time

SLOWDOWN = float(os.environ.get("ISOLATE_TEST_SLOWDOWN", "1"))

# With so much to pass on, a command gets a subreaper of its own, and starts the slowest way: by two forks.
TOO_LARGE_TO_REUSE = dict.fromkeys("AB", "x" * 100_000)


def seconds(count):
    return count * SLOWDOWN


def eventually(condition, within=20):
    """Poll until `condition()` is true, and return its last answer."""
    deadline = time.monotonic() + seconds(within)
    while not (answer := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return answer


def time_to_get_going(sandbox):
    """A timeout that lets a few commands start first, at the machine's present load."""
    return seconds(0.3) + 10 * sandbox.shell("true", env=TOO_LARGE_TO_REUSE).usage.wall_time
