"""The caller's peak memory while it moves 1 GiB, against the same work with a sixteenth of the data."""

import multiprocessing
import os
import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from isolate import Limits, Sandbox, WeakerIsolationWarning

from .measure import Row, benchmark

ROOMY = Limits(memory="4GiB", disk="2GiB")


def print_mebibytes(backend, count):
    with Sandbox(backend) as sandbox:
        result = sandbox.run(f"for _ in range({count}): print('x' * (2**20 - 1))").check()
        assert result.truncated


def copy_mebibytes(backend, count):
    with tempfile.TemporaryDirectory() as directory, Sandbox(backend, limits=ROOMY) as sandbox:
        Path(directory, "in").mkdir()
        for number in range(count // 16):
            with open(f"{directory}/in/{number}", "wb") as file:
                file.truncate(16 * 2**20)
        sandbox.files.upload(f"{directory}/in", "tree")
        sandbox.files.download("tree", f"{directory}/out")
        assert sum(entry.stat().st_size for entry in os.scandir(f"{directory}/out")) == count * 2**20


def peak_after(work, backend, count):
    warnings.simplefilter("ignore", WeakerIsolationWarning)
    work(backend, count)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def peak_of_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return [pool.submit(peak_after, *arguments).result()]


@benchmark
def flat_memory():
    for backend in ("process", "gvisor"):
        for work, label in ((print_mebibytes, "printed"), (copy_mebibytes, "copied in and out")):
            large, small = (peak_of_new_process(work, backend, count) for count in (1024, 64))
            yield Row(f"`{backend}`: caller's peak, 1 GiB {label}", large, "64 MiB", small, 1.1, "MiB")
