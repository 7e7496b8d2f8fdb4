"""Many sandboxes on each backend, and many calls in one, from this program."""

import functools
import os
import tempfile
import time

from isolate import Sandbox
from tests import census
from tests.conformance import targets

from . import holdings, loads

# Root adds its cgroups to what an ordinary user runs.
if os.geteuid() == 0:
    SANDBOXES = {"process": 10_000, "gvisor": 300}
else:
    SANDBOXES = {"process": 100_000, "landlock": 1000, "gvisor": 300, "podman": 300, "docker": 300}
CALLS = {"process": 100_000}
_LONGEST_CALL = 1.0


def soak(scale):
    for name in targets.chosen() if os.environ.get("ISOLATE_TEST_BACKENDS") else SANDBOXES:
        with tempfile.TemporaryFile("ab+") as file:
            for line, is_good in _soak_backend(name, scale, holdings.Ids(file)):
                yield f"{name}: {line}", is_good


def _soak_backend(name, scale, ids):
    with targets.prepare(name) as backend:
        engine = set(census.children(os.getpid())) - census.helpers()

        def watched(title, work, warm_up):
            """Caches fill and helpers start in the warm-up, which is not counted."""
            take = functools.partial(holdings.of_this_program, backend, ids, engine)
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
            warm_up = functools.partial(run, max(count // 10, 200))  # with each kind of call
            yield watched(f"{count} calls in one sandbox", functools.partial(run, count), warm_up)
        for limit, (median, longest) in loads.beside_a_hog(backend).items():
            beside = limit if limit == "alone" else f"beside a sandbox at limits.{limit}"
            line = f"a call {beside}: median {median * 1000:.1f} ms, longest {longest * 1000:.0f} ms"
            yield line, longest < _LONGEST_CALL
