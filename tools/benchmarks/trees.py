"""A large tree: copied in at the start, and copied again by a fork. The peer is `cp -a` on the host."""

import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path

from isolate import Mount, Sandbox

from .measure import Row, benchmark

_FILES, _SIZE, _TURNS = 20_000, 5000, 10


def _plant(top):
    for number in range(_FILES):
        directory = top / f"package{number // 1000}" / f"part{number // 50}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.py").write_bytes(os.urandom(_SIZE))


def _timed(samples, work):
    start = time.perf_counter()
    result = work()
    samples.append((time.perf_counter() - start) * 1000)
    return result


def _rows(backend, start_at_most, fork_at_most):
    """The host's copies stay to the end: ext4 is slow to reuse the inodes that were just freed."""
    copies, starts, forks = [], [], []
    with Sandbox(backend):
        pass  # one-off costs, such as starting the fork server
    with tempfile.TemporaryDirectory() as host:
        source = Path(host, "source")
        _plant(source)
        kind = subprocess.check_output(["findmnt", "-nfo", "FSTYPE", "-T", host], text=True).strip()
        mounts = [Mount(source, "/workspace/tree", mode="copy")]
        for turn in range(_TURNS):
            if turn % 2 == 0:
                _timed(
                    copies, functools.partial(subprocess.check_call, ["cp", "-a", source, f"{host}/{turn}"])
                )
            with (
                _timed(starts, lambda: Sandbox(backend, mounts=mounts).__enter__()) as sb,
                _timed(forks, functools.partial(sb.fork, memory=False)) as twin,
            ):
                assert twin.shell("find tree -type f -size 10 | wc -l").stdout == f"{_FILES}\n"
    peer = f"`cp -a` on {kind}"
    yield Row(f"`{backend}`: start with a copy of {_FILES:,} files", starts, peer, copies, start_at_most)
    yield Row(f"`{backend}`: `fork(memory=False)` of that", forks, peer, copies, fork_at_most)


@benchmark
def trees_process():
    yield from _rows("process", 1, 1.5)


@benchmark
def trees_gvisor():
    yield from _rows("gvisor", 2, 4)
