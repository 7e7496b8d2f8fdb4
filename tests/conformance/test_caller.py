"""What a sandbox leaves alone in the program that uses it: its stdin, its threads and its warnings."""

import asyncio
import contextlib
import linecache
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import AsyncSandbox, Limits, Sandbox, WeakerIsolationWarning
from isolate.backends import Process
from isolate.backends.base import WATCHDOG
from tests.waiting import seconds


@contextlib.contextmanager
def pipe(mode, **options):
    reading, writing = os.pipe()
    with open(reading, mode, **options) as source, open(writing, "wb", 0) as sink:
        yield source, sink


@contextlib.contextmanager
def socket_pair():
    near, far = socket.socketpair()
    with near, far, near.makefile("rb") as source, far.makefile("wb", 0) as sink:
        yield source, sink


OPEN_ENDED = {
    "buffered": lambda: pipe("rb"),
    "raw": lambda: pipe("rb", buffering=0),
    "text": lambda: pipe("r", encoding="utf-8"),
    "socket": socket_pair,
}


@pytest.mark.parametrize("opened", OPEN_ENDED.values(), ids=OPEN_ENDED)
def test_input_that_stays_open_is_not_read_after_the_call(sb, opened):
    with opened() as (source, sink):
        sink.write(b"own\nahead\n")
        assert source.readline() in ("own\n", b"own\n")
        assert sb.exec(["head", "-n1"], input=source).check().stdout == "ahead\n"
        sink.write(b"later\n")
        for thread in threading.enumerate():
            if thread.name == "isolate-stdin":
                thread.join(seconds(5))
        sink.write(b"last\n")
        assert source.readline() in ("later\n", b"later\n")


def test_text_from_a_pipe_may_be_cut_inside_a_character(sb):
    with pipe("r", encoding="utf-8") as (source, sink):
        sink.write("one\n\u20ac".encode()[:-1])

        def go_on(_):
            if not sink.closed:
                sink.write("\u20ac".encode()[-1:])
                sink.close()

        assert sb.exec(["cat"], input=source, on_stdout=go_on).check().stdout == "one\n\u20ac"


def test_a_caller_whose_stdin_stays_open_exits_cleanly():
    program = "import sys, isolate\nwith isolate.Sandbox() as sb: sb.exec(['true'], input=sys.stdin.buffer)"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as caller:
        assert caller.wait(seconds(60)) == 0


def test_async_calls_do_not_wait_for_the_applications_executor(backend):
    async def main():
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, release.wait, seconds(60))
        try:
            async with AsyncSandbox(backend) as sb:
                assert (await sb.run("6 * 7")).value == 42
            assert not busy.done()
        finally:
            release.set()

    asyncio.run(main())


def test_a_warning_points_at_the_callers_line(monkeypatch):
    launch = Process.launch

    def polling_the_disk(self, plan, cleanup):
        guest = launch(self, plan, cleanup)
        guest.mechanisms = {**guest.mechanisms, "disk": WATCHDOG}
        return guest

    async def open_one():
        async with AsyncSandbox("process", limits=Limits(disk="9MiB")):
            pass

    monkeypatch.setattr(Process, "launch", polling_the_disk)
    with pytest.warns(WeakerIsolationWarning) as caught:  # noqa: PT031
        Sandbox("process", limits=Limits(disk="9MiB")).__enter__().close()
        asyncio.run(open_one())
    lines = [linecache.getline(warning.filename, warning.lineno).split("(")[0].strip() for warning in caught]
    assert lines == ["Sandbox", "async with AsyncSandbox"]
