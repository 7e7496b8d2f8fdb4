"""What isolation costs when every small program gets a sandbox of its own."""

import os
import resource
import subprocess
import sys
import threading
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path

from isolate import Pool, Sandbox

from . import peers
from .measure import Row, benchmark, in_turns, timed

# It times itself by the wall clock, which leaves out the start and takes in any pause by the watchdog.
SPIN = """
import time
def spin():
    total = 0
    for number in range(1_000_000): total += number * number
    return total
start = time.perf_counter()
assert spin() == 333332833333500000
print((time.perf_counter() - start) * 1000)
"""
MIB = 2**20


@benchmark
def start_process():
    ours, theirs = in_turns(lambda: peers.open_run_close("process"), peers.bubblewrap, count=400, turns=2)
    yield Row("`process`: open, run, close", ours, "bubblewrap", theirs, 0.6)


@benchmark
def start_process_with_pandas():
    def ours():
        peers.open_run_close("process", peers.PANDAS, preload=["pandas"])

    def bare():
        peers.bubblewrap(peers.PANDAS)

    ours()
    before, samples, after = timed(bare, 10), timed(ours, 200), timed(bare, 10)
    yield Row("`process`, pandas preloaded: open, run, close", samples, "bubblewrap", before + after, 0.05)


@benchmark
def start_gvisor_with_pandas():
    def ours():
        peers.open_run_close("gvisor", peers.PANDAS, preload=["pandas"])

    with peers.bare_runsc(peers.PANDAS) as bare:
        ours()
        before, samples, after = timed(bare, 5), timed(ours, 200), timed(bare, 5)
    yield Row(
        "`gvisor`, pandas preloaded: open, run, close", samples, "bare `runsc run`", before + after, 1 / 2
    )


@benchmark
def lease():
    ours, theirs = [], []
    for _ in range(10):
        with Pool(20, backend="process") as pool, ExitStack() as leases:

            def first_result(pool=pool, leases=leases):
                assert leases.enter_context(pool.sandbox()).run(peers.CODE).stdout == "42\n"

            ours += timed(first_result, 20)
        theirs += timed(peers.bubblewrap, 10)
    yield Row("`process`: lease from a filled pool, run", ours, "bubblewrap", theirs, 1 / 8)


@benchmark
def cpu_bound():
    """A control shows how much of the ratio is noise. Each of the three comes first equally often."""

    def outside():
        return subprocess.check_output([sys.executable, "-c", SPIN])

    ours, theirs, control = [], [], []
    with Sandbox("process") as sandbox:

        def inside():
            return sandbox.run(SPIN, fresh=True).check().stdout

        for order in 15 * list(permutations([(ours, inside), (theirs, outside), (control, outside)])):
            for samples, work in order:
                samples.append(float(work()))
    yield Row("`process`: a CPU-bound loop", ours, "unsandboxed", theirs, 1.03)
    yield Row("The same loop unsandboxed, as a control", control, "unsandboxed", theirs)


@benchmark
def file_transfer():
    data = os.urandom(128 * MIB)

    def into_pipe():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as cat:
            cat.stdin.write(data)

    def out_of_pipe():
        with subprocess.Popen(["head", "-c", str(len(data)), "/dev/zero"], stdout=subprocess.PIPE) as head:
            assert len(head.stdout.read()) == len(data)

    with Sandbox("process") as sandbox:
        ours, theirs = in_turns(lambda: sandbox.files.write_bytes("data", data), into_pipe, count=10)
        yield Row("`process`: write a file of 128 MiB", ours, "a plain pipe", theirs, 2.5)
        ours, theirs = in_turns(lambda: sandbox.files.read_bytes("data"), out_of_pipe, count=10)
        yield Row("`process`: read it back", ours, "a plain pipe", theirs, 3)


def mebibytes_in_use():
    """An agent does not let its PSS be read. Over many sandboxes, the machine's total comes to the same."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(fields["AnonPages:"]) + int(fields["Shmem:"])) / 1024


@benchmark
def idle():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    peers.open_run_close("process")
    threads, before = threading.active_count(), mebibytes_in_use()
    with ExitStack() as sandboxes:
        starts = timed(lambda: sandboxes.enter_context(Sandbox("process")).run(peers.CODE).check(), 500)
        yield Row("`process`: the last 20 of 500 starts", starts[-20:], "the first 20", starts[:20], 1.2)
        yield Row(
            "`process`: caller's threads, 500 open", [threading.active_count()], "none open", [threads], 1, ""
        )
        each = (mebibytes_in_use() - before) / 500
        yield Row("`process`: memory of each idle sandbox", [each], "the budget", [5], 1, "MiB")
