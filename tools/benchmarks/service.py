"""What the service adds: to a call, to a start, under load, and to its memory while files pass through."""

import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from isolate import Client
from tests.service.serving import serving

from . import peers
from .measure import Row, benchmark, in_turns

# For a trial on a small machine.
SCALE = float(os.environ.get("ISOLATE_BENCH_SCALE", "1"))
CONFIG = '[policies.default]\nbackend = "process"\nlimits = {disk = "2GiB", memory = "4GiB"}'


@contextlib.contextmanager
def served():
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), CONFIG) as server:
        yield server


@benchmark
def service_warm():
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, ISOLATE_CACHE=cache, ISOLATE_URL=""),
        peers.ipykernel() as kernel,
        Client() as client,
        client.sandbox(backend="process") as sandbox,
    ):

        def call():
            assert sandbox.run(peers.CODE).stdout == "42\n"

        ours, theirs = in_turns(call, kernel, count=1000)
    yield Row("`process`: a warm `run` through the local service", ours, "ipykernel", theirs, 1 / 2)


@benchmark
def service_start():
    with served() as server, Client(server.url, token=server.token) as client:

        def over_http():
            with client.sandbox() as sandbox:
                assert sandbox.run(peers.CODE).stdout == "42\n"

        ours, theirs = in_turns(over_http, lambda: peers.open_run_close("process"), count=100)
    yield Row("`process`: create, run, destroy over HTTP", ours, "embedded", theirs, 2)


def _keep_busy(url, token, names, begin, end):
    """One client, which calls its sandboxes in turn with no rest. Any error ends the benchmark."""
    samples = []
    with Client(url, token=token) as client:
        sandboxes = list(map(client.get, names))
        time.sleep(max(0, begin - time.time()))
        while time.time() < end:
            for name, sandbox in zip(names, sandboxes, strict=True):
                start = time.perf_counter()
                assert sandbox.run("name").value == name
                samples.append((time.perf_counter() - start) * 1000)
    return samples


def _keep_some_busy(url, token, shares, begin, end):
    with concurrent.futures.ThreadPoolExecutor(len(shares)) as threads:
        work = [threads.submit(_keep_busy, url, token, names, begin, end) for names in shares]
        return [sample for each in work for sample in each.result()]


@benchmark
def service_load():
    count, clients, processes = round(500 * SCALE), round(100 * SCALE), 4
    names = [f"sandbox-{number}" for number in range(count)]
    shares = [names[first::clients] for first in range(clients)]
    with served() as server, Client(server.url, token=server.token) as client:
        try:
            for name in names:
                client.sandbox(name).run("", variables={"name": name}).check()
            begin = time.time() + 10
            jobs = [
                (server.url, server.token, shares[n::processes], begin, begin + 20) for n in range(processes)
            ]
            with multiprocessing.get_context("spawn").Pool(processes) as pool:
                samples = [sample for some in pool.starmap(_keep_some_busy, jobs) for sample in some]
        finally:
            for each in client.list():
                client.get(each.id).destroy()
    slowest = statistics.quantiles(samples, n=100)[-1]
    work = f"{count} sandboxes, {clients} busy clients: p99"
    yield Row(work, [slowest], "the median", [statistics.median(samples)], 10)


class _Zeros(io.RawIOBase):
    def __init__(self, size):
        self.left = size

    def read(self, size):
        size = min(size, self.left)
        self.left -= size
        return bytes(size)


@benchmark
def service_transfer():
    size = round(2**30 * SCALE)
    with (
        served() as server,
        Client(server.url, token=server.token) as client,
        client.sandbox() as sandbox,
        tempfile.TemporaryDirectory() as folder,
    ):

        def peak_after(size):
            sandbox.files.upload(_Zeros(size), "large")
            sandbox.files.download("large", f"{folder}/large")
            assert os.path.getsize(f"{folder}/large") == size
            return (
                int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
                / 1024
            )

        small, large = peak_after(16 << 20), peak_after(size)
    work = f"The service's peak memory after {size >> 20} MiB up and down"
    yield Row(work, [large], "after 16 MiB", [small], 1.25, "MiB")
