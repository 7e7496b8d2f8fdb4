"""A frame of a million rows and ten numeric columns, each way, against pickle through a pipe."""

import pickle
import subprocess
import sys
import tracemalloc

from isolate import Sandbox

from .measure import Row, benchmark, in_turns

# Takes a frame and says so, or gives back the last one.
_PEER = """
import pickle, sys
while True:
    try:
        given = pickle.load(sys.stdin.buffer)
    except EOFError:
        break
    if given is not None:
        kept = given
    pickle.dump(kept if given is None else len(given), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()
"""
_ROWS = 1_000_000


def peak_mebibytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def crossings(backend):
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    columns = [*random.random((5, _ROWS)), *random.integers(0, 2**40, (5, _ROWS))]
    frame = pd.DataFrame(dict(zip("abcdefghij", columns, strict=True)))
    size = int(frame.memory_usage().sum()) / 2**20
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Sandbox(backend) as sb, subprocess.Popen([sys.executable, "-c", _PEER], **pipes) as peer:

        def ask_peer(value):
            pickle.dump(value, peer.stdin, pickle.HIGHEST_PROTOCOL)
            peer.stdin.flush()
            return pickle.load(peer.stdout)

        def send():
            assert sb.run("len(df)", variables={"df": frame}).value == _ROWS

        for way, ours, theirs, held in (
            ("in", send, lambda: ask_peer(frame), 1),
            ("out", lambda: sb.get("df"), lambda: ask_peer(None), 0),
        ):
            times, pickled = in_turns(ours, theirs, count=10)
            yield Row(f"`{backend}`: a frame of 1M rows, {way}", times, "`pickle` through a pipe", pickled, 3)
            peak = held * size + peak_mebibytes(ours)
            yield Row(f"`{backend}`: caller's peak, that frame {way}", [peak], "the frame", [size], 3, "MiB")
        pd.testing.assert_frame_equal(sb.get("df"), frame)


@benchmark
def frames_process():
    yield from crossings("process")


@benchmark
def frames_gvisor():
    yield from crossings("gvisor")
