"""What several replicas cost, on a real API server, and what follows from that for 100 nodes."""

import contextlib
import json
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
_COUNT = 50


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


def _cpu_ms_each(work, pids, count):
    """What the processes spend anyway is measured for as long, and taken off."""
    began, before = time.monotonic(), _cpu_ms(pids)
    for _ in range(count):
        work()
    busy = _cpu_ms(pids)
    time.sleep(time.monotonic() - began)
    return (2 * busy - before - _cpu_ms(pids)) / count


@benchmark
def replicas():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(control_plane(folder))
        pods = stack.enter_context(stateful_set(cluster, folder, CONFIG))
        clients = [stack.enter_context(pods.client(ordinal)) for ordinal in range(3)]
        servers = [server.process.pid for server in pods.servers]
        holder = pods.holder_of(clients[0].sandbox("warm"))
        near, far = clients[holder].get("warm"), clients[holder - 1].get("warm")

        def call(sandbox):
            assert sandbox.run(peers.CODE).stdout == "42\n"

        ours, theirs = in_turns(lambda: call(far), lambda: call(near), count=1000)
        yield Row("`process`: a warm `run` through another replica", ours, "through its own", theirs, 2)

        def use(name):
            sandbox = clients[0].sandbox(name)
            call(sandbox)
            sandbox.destroy()

        def api_calls(name):
            return pods.api_calls_of(lambda: [use(name) for _ in range(10)]) / 10

        unnamed, named = api_calls(None), api_calls("counted")
        yield Row("Calls to the API server for an unnamed sandbox", [unnamed], "a named one", [named], 0, "")

        call_ms = _cpu_ms_each(lambda: call(far), servers, 2000)
        start_ms = _cpu_ms_each(lambda: use("timed"), servers, _COUNT)
        name_ms = _cpu_ms_each(lambda: use("timed"), cluster.pids(), 4 * _COUNT)
        before = sum(map(_memory_mib, servers))
        for number in range(_COUNT):
            call(clients[0].sandbox(f"idle-{number}"))
        memory = (sum(map(_memory_mib, servers)) - before) / _COUNT
        lease = len(json.dumps(pods.leases()[0]))
    print(
        f"An idle sandbox: {memory:.1f} MiB. Its Lease: {lease} bytes. CPU of replicas: {call_ms:.2f} ms for "
        f"a call that is passed on, {start_ms:.1f} ms for a named sandbox's life. CPU of the API server and "
        f"etcd for that life: {name_ms:.1f} ms.\n{NODES} replicas, each with one core for its event loop: "
        f"{NODES * 1000 / call_ms:.0f} calls a second, or {NODES * 1000 / start_ms:.0f} new sandboxes. "
        f"Each core of the control plane: {1000 / name_ms:.0f} new names a second.",
        file=sys.stderr,
    )
