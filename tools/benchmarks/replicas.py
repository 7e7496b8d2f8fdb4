"""What several replicas cost, on a real API server, and what follows from that for 100 nodes."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.kubernetes.cluster import control_plane
from tests.kubernetes.replicas import stateful_set

from . import peers
from .measure import Row, benchmark, in_turns

CONFIG = 'policies.default.backend = "process"'
NODES = 100


def _cpu_ms(pids):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) * 1000 / os.sysconf("SC_CLK_TCK")


def _memory_mib(pid):
    """Of a process and all beneath it, with shared pages counted once."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return own + sum(
            _memory_mib(child) for task in tasks for child in (task / "children").read_text().split()
        )
    return 0


def _cpu_ms_each(work, count, *groups):
    """For each group of processes. What they spend anyway is measured for as long, and taken off."""
    began, before = time.monotonic(), list(map(_cpu_ms, groups))
    for _ in range(count):
        work()
    busy = list(map(_cpu_ms, groups))
    time.sleep(time.monotonic() - began)
    readings = zip(before, busy, map(_cpu_ms, groups), strict=True)
    return [((second - first) - (third - second)) / count for first, second, third in readings]


def _call(sandbox):
    assert sandbox.run(peers.CODE).stdout == "42\n"


def _use(client, name):
    sandbox = client.sandbox(name)
    _call(sandbox)
    sandbox.destroy()


def model(client, far, servers, control, count=100):
    """`far` is a sandbox through a replica that lacks it. `servers` and `control` are process ids."""
    (call,) = _cpu_ms_each(lambda: _call(far), 20 * count, servers)
    life, name = _cpu_ms_each(lambda: _use(client, "timed"), count, servers, control)
    before = sum(map(_memory_mib, servers))
    for number in range(count):
        _call(client.sandbox(f"idle-{number}"))
    memory = (sum(map(_memory_mib, servers)) - before) / count
    return (
        f"An idle sandbox: {memory:.1f} MiB. The replicas' CPU: {call:.2f} ms for a call that is passed on, "
        f"{life:.1f} ms for a named sandbox's life. The control plane's for that life: {name:.1f} ms.\n"
        f"{NODES} replicas, of one core each: {NODES * 1000 / call:.0f} calls a second, or "
        f"{NODES * 1000 / life:.0f} new sandboxes. A core of the control plane: {1000 / name:.0f} new names."
    )


@benchmark
def replicas():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(control_plane(folder))
        pods = stack.enter_context(stateful_set(cluster, folder, CONFIG))
        clients = [stack.enter_context(pods.client(ordinal)) for ordinal in range(3)]
        holder = pods.holder_of(clients[0].sandbox("warm"))
        near, far = clients[holder].get("warm"), clients[holder - 1].get("warm")
        ours, theirs = in_turns(lambda: _call(far), lambda: _call(near), count=1000)
        yield Row("`process`: a warm `run` through another replica", ours, "through its own", theirs, 2)

        def api_calls(name):
            return pods.api_calls_of(lambda: [_use(clients[0], name) for _ in range(10)]) / 10

        unnamed, named = api_calls(None), api_calls("counted")
        yield Row("Calls to the API server for an unnamed sandbox", [unnamed], "a named one", [named], 0, "")
        servers = [server.process.pid for server in pods.servers]
        print(model(clients[0], far, servers, cluster.pids()), file=sys.stderr)
