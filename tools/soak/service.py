"""An hour through a real `isolate serve`, at a light and steady load."""

import functools
import math
import os
import random
import tempfile
import time
from pathlib import Path

from tests import census
from tests.service.serving import serving

from . import holdings, loads
from .client_loads import USES, User

SECONDS = 3600
CLIENTS = 4
CONFIG = '[policies.default]\nlimits = { timeout = "10m" }'  # The machine may be busy.
# What a client rests on average between two sandboxes, which keeps the load near a tenth of a core.
_SECONDS_OF_REST = 8
_SECONDS_BETWEEN_COUNTS = 300
_SHARE_OF_GVISOR = 0.05
# Pools start threads as needed, and keep them: asyncio's up to its size, and ours one for each client.
_POOL_THREADS = min(32, os.cpu_count() + 4) + CLIENTS


def _warm_up(user, index, stopping):
    """Every use on both backends, with all clients at once: more than the steady load ever asks."""
    for use in USES:
        use(user, "process")
    for use in USES[index::CLIENTS]:
        use(user, "gvisor")


def _steady_load(until, user, index, stopping):
    while (rest := random.uniform(0, 2 * _SECONDS_OF_REST)) < until - time.monotonic():
        if stopping.wait(rest):
            return
        random.choice(USES)(user, "gvisor" if random.random() < _SHARE_OF_GVISOR else "process")
    stopping.wait(until - time.monotonic())


def _holdings_after(load, server):
    """What the server holds once the load is over, and its sandboxes and clients have gone."""

    def client(index, stopping):
        with User(server) as user:
            load(user, index, stopping)

    try:
        loads.in_threads(client, CLIENTS)
        assert "Traceback" not in server.log(), "The server has logged an error."
    except Exception as error:
        error.add_note(f"The end of the server's log:\n{server.log()[-4000:]}")
        raise
    return holdings.settled(functools.partial(holdings.of_server, server))


def soak(scale):
    seconds = SECONDS * scale
    periods = math.ceil(seconds / _SECONDS_BETWEEN_COUNTS)
    census.adopt_orphans()
    with tempfile.TemporaryDirectory() as folder:
        env = {"TMPDIR": tempfile.gettempdir(), "ISOLATE_CACHE": f"{folder}/cache"}
        with serving(Path(folder), CONFIG, env=env) as server:
            before, began = _holdings_after(_warm_up, server), time.monotonic()
            yield f"service: after its warm-up it holds {before}", True
            for period in range(1, periods + 1):
                load = functools.partial(_steady_load, began + seconds * period / periods)
                growth = holdings.growth(before, _holdings_after(load, server))
                count, elapsed = server.log().count(" created "), time.monotonic() - began
                line = f"service: {count} sandboxes after {elapsed:.0f} s (load {os.getloadavg()[0]:.1f})"
                is_good = not holdings.is_too_much(growth, threads=_POOL_THREADS)
                yield f"{line}, growth {growth or 'none'}", is_good
        yield f"service: it stopped with status {server.process.returncode}", server.process.returncode == 0
