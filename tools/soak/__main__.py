"""Soak each backend. It fails on any wrong answer, error, growth or stall."""

import argparse
import functools
import os
import sys
import tempfile
import time
import warnings

from isolate import Sandbox, WeakerIsolationWarning
from tests import census
from tests.conformance import targets

from . import holdings, loads

SANDBOXES = {"process": 10_000, "landlock": 1000, "gvisor": 300, "podman": 300, "docker": 300}
CALLS = {"process": 100_000}
# Root adds its cgroups to what an ordinary user runs.
DEFAULT = tuple(SANDBOXES) if os.geteuid() else ("process", "gvisor")
_LONGEST_CALL = 1.0


def soak(name, scale):
    """Yield each line of the report, and whether it is a good one."""
    with targets.prepare(name) as backend:
        ids, engine = set(), set(census.children(os.getpid())) - census.helpers()

        def watched(title, work, warm_up):
            """Caches fill and helpers start in the warm-up, which is not counted."""
            take = functools.partial(holdings.measure, backend, ids, engine)
            warm_up()
            before, began = holdings.settled(take), time.monotonic()
            work()
            seconds, after = time.monotonic() - began, holdings.settled(take)
            growth = holdings.growth(before, after)
            line = f"{title} in {seconds:.0f} s (load {os.getloadavg()[0]:.1f}), growth {growth or 'none'}"
            return line, not holdings.is_too_much(growth)

        half = max(int(SANDBOXES.get(name, 300) * scale) // 2, loads.AT_ONCE)
        for load, source in (loads.from_threads, "16 threads"), (loads.from_asyncio, "asyncio"):
            run = functools.partial(load, backend, note=ids.add)
            warm_up = functools.partial(run, max(half // 20, loads.AT_ONCE))
            yield watched(f"{half} sandboxes from {source}", functools.partial(run, half), warm_up)
        count = int(CALLS.get(name, 10_000) * scale)
        with Sandbox(backend) as sb:
            run = functools.partial(loads.calls, sb)
            yield watched(f"{count} calls in one sandbox", lambda: run(count), lambda: run(count // 10))
        for limit, (median, longest) in loads.beside_a_hog(backend).items():
            beside = limit if limit == "alone" else f"beside a sandbox at limits.{limit}"
            line = f"a call {beside}: median {median * 1000:.1f} ms, longest {longest * 1000:.0f} ms"
            yield line, longest < _LONGEST_CALL


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="ISOLATE_TEST_BACKENDS picks the backends.")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full counts")
    scale, failed = parser.parse_args().scale, False
    warnings.simplefilter("ignore", WeakerIsolationWarning)
    with tempfile.TemporaryDirectory(prefix="soak-") as own:
        os.chmod(own, 0o1777)
        tempfile.tempdir = own
        for name in targets.chosen() if os.environ.get("ISOLATE_TEST_BACKENDS") else DEFAULT:
            for line, is_good in soak(name, scale):
                print(f"{name}: {line}{'' if is_good else '  FAILED'}", flush=True)
                failed |= not is_good
    sys.exit(failed)


if __name__ == "__main__":
    main()
