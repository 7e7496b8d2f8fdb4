"""The cost of calling a host tool."""

from isolate import Sandbox

from . import peers
from .measure import Row, benchmark, timed

_TIMED_INSIDE = """
import time
samples = []
for _ in range(200):
    start = time.perf_counter()
    assert {tool}(21) == 42
    samples.append((time.perf_counter() - start) * 1000)
samples
"""


async def double_later(number):
    return 2 * number


def tool_calls(backend):
    tools = {"sync": lambda number: 2 * number, "later": double_later}
    plain, awaited, runs = [], [], []
    with Sandbox(backend, tools=tools) as tooled, Sandbox(backend) as bare:
        bare.run(peers.CODE)
        for _ in range(5):
            plain += tooled.run(_TIMED_INSIDE.format(tool="sync")).check().value
            awaited += tooled.run(_TIMED_INSIDE.format(tool="later")).check().value
            runs += timed(lambda: bare.run(peers.CODE), 200)
    yield Row(f"`{backend}`: a host tool call", plain, "a warm `run`", runs, 2)
    yield Row(f"`{backend}`: an async host tool call", awaited, "a warm `run`", runs, 2)


@benchmark
def tools_process():
    yield from tool_calls("process")


@benchmark
def tools_gvisor():
    yield from tool_calls("gvisor")
