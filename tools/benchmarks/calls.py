"""The cost of a start, and of a call."""

import functools

from isolate import Sandbox

from . import peers
from .measure import Row, benchmark, in_turns, timed


def warm_run(backend, label, at_most):
    with peers.ipykernel() as kernel, Sandbox(backend) as sandbox:

        def call():
            assert sandbox.run(peers.CODE).stdout == "42\n"

        ours, theirs = in_turns(call, kernel, count=1000)
    return Row(f"`{label}`: a warm `run`", ours, "ipykernel", theirs, at_most)


@benchmark
def warm_process():
    yield warm_run("process", "process", 0.08)


@benchmark
def warm_gvisor():
    yield warm_run("gvisor", "gvisor", 1 / 4)


@benchmark
def start_gvisor():
    """All in a row, so that work left for later is counted. The peer runs on both sides, against drift."""
    ours = functools.partial(peers.open_run_close, "gvisor")
    with peers.bare_runsc() as bare:
        ours()  # one-off costs, such as starting the fork server
        before, samples, after = timed(bare, 50), timed(ours, 200), timed(bare, 50)
    yield Row("`gvisor`: open, run, close", samples, "bare `runsc run`", before + after, 1.15)


@benchmark
def warm_bash():
    for backend in ("process", "gvisor"):
        with Sandbox(backend) as sandbox, sandbox.interpreter("bash") as bash:

            def builtin():
                assert bash.run("echo $((6 * 7))").stdout == "42\n"

            def cell():
                assert sandbox.run(peers.CODE).stdout == "42\n"

            ours, theirs = in_turns(builtin, cell, count=1000)
        yield Row(f"`{backend}`: a builtin in a bash interpreter", ours, "a warm `run`", theirs, 2)
