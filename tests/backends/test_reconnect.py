"""A real agent whose stream is paused, cut and re-established, as a VM snapshot does it.

It runs behind no wall here, with only the test's own code, so that the test holds both ends of its stream.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from isolate import Limits, SandboxClosedError
from isolate.backends.base import DescriptorStream, Guest
from isolate.session.drivers.in_thread import run_blocking
from tests.support.servers import echo, serving
from tests.waiting import eventually, seconds

# Each new stream is handed to it over the socket on its stdin.
AGENT = """
import os, socket
from isolate.guest.agent import Agent
door = socket.socket(fileno=0)
def connect():
    (fd,) = socket.recv_fds(door, 1, 1)[1]
    return fd, fd
os._exit(Agent(connect).serve())
"""


class Unwalled:
    name = "unwalled"

    def __init__(self, workdir):
        self._workdir = str(workdir)

    def launch(self, plan, cleanup):
        self._streams = cleanup.enter_context(ExitStack())
        self._door, theirs = socket.socketpair()
        cleanup.enter_context(self._door)
        with theirs:
            self.agent = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", AGENT], stdin=theirs))
        cleanup.callback(self.agent.kill)
        return Guest(
            stream=self.connect(),
            setup={"workdir": self._workdir},
            mechanisms={"disk": "none"},
            last_words=str,
            reconnect=self.reconnect,
            reply_timeout=seconds(5),
        )

    def connect(self):
        self.stream, theirs = socket.socketpair()
        self._streams.enter_context(self.stream)
        with theirs:
            socket.send_fds(self._door, [b"."], [theirs.fileno()])
        return DescriptorStream(self.stream.fileno(), self.stream.fileno())

    def reconnect(self):
        self.stream.close()
        return self.connect()


@pytest.fixture
def backend(tmp_path):
    return Unwalled(tmp_path)


@pytest.fixture
def sandbox(make):
    return make(limits=Limits(memory=None, processes=None))


def replace_stream(sandbox, cut=None):
    running = sandbox._core._running
    run_blocking(
        running.connection.replace_stream(cut or running.guest.reconnect, running.guest.reply_timeout)
    )


def test_a_relayed_socket_outlives_the_stream(sandbox):
    with (
        serving("echo.test", talk=echo) as server,
        sandbox.forward(server.port) as forward,
        socket.create_connection((forward.host, forward.port), seconds(20)) as client,
        client.makefile("rb") as answers,
    ):
        for _ in range(3):
            data = os.urandom(8192)
            client.sendall(data)
            replace_stream(sandbox)
            assert answers.read(len(data)) == data


def test_state_and_a_background_process_outlive_the_stream(sandbox):
    sandbox.run("kept = 42")
    with sandbox.spawn(["cat"]) as echo:
        for _ in range(3):
            echo.stdin.write(b"before")
            replace_stream(sandbox)
            data = os.urandom(8192)
            echo.stdin.write(data)
            assert echo.stdout.read(6 + len(data), timeout=seconds(20)) == b"before" + data
            assert sandbox.run("kept").value == 42


def test_data_in_flight_is_neither_lost_nor_repeated(sandbox):
    data = os.urandom(8 << 20)
    with sandbox.spawn(["cat"]) as echo, ThreadPoolExecutor(1) as pool:
        pool.submit(echo.stdin.write, data, timeout=seconds(60))
        for at in range(0, len(data), 1 << 19):
            replace_stream(sandbox)
            assert echo.stdout.read(1 << 19, timeout=seconds(20)) == data[at : at + (1 << 19)]


def test_the_agent_gets_over_a_first_connection_that_closes_at_once(sandbox, backend):
    def cut_twice():
        backend.reconnect()
        return backend.reconnect()

    replace_stream(sandbox, cut_twice)
    assert sandbox.run("1 + 1").value == 2


def test_a_call_made_during_the_cut_waits_for_the_new_stream(sandbox, backend):
    calls = []

    def cut():
        calls.append(pool.submit(sandbox.run, "1 + 1"))
        time.sleep(0.1)
        assert not calls[0].done()
        return backend.reconnect()

    with ThreadPoolExecutor(1) as pool:
        replace_stream(sandbox, cut)
        assert calls[0].result().value == 2


def test_a_stop_that_cannot_be_delivered_yet_is_not_held_against_the_agent(sandbox, backend):
    guest = sandbox._core._running.guest

    def long_cut():
        reply_timeout, guest.reply_timeout = guest.reply_timeout, 0.05
        process.kill()
        guest.reply_timeout = reply_timeout
        time.sleep(0.2)
        return backend.reconnect()

    with sandbox.spawn(["cat"]) as process:
        replace_stream(sandbox, long_cut)
        assert process.wait(seconds(20)) == 137
    assert sandbox.alive


def test_a_failure_to_reconnect_destroys_the_sandbox(sandbox, backend):
    def fail():
        raise OSError("no stream")

    with pytest.raises(OSError, match="no stream"):
        replace_stream(sandbox, fail)
    with pytest.raises(SandboxClosedError, match="could not be re-established"):
        sandbox.run("1")
    assert backend.agent.returncode == -signal.SIGKILL


def test_a_cut_without_a_pause_is_the_end(sandbox, backend):
    backend.stream.shutdown(socket.SHUT_WR)
    assert backend.agent.wait(seconds(20)) == 0
    assert eventually(lambda: not sandbox.alive)


def test_an_agent_that_does_not_stop_a_call_is_destroyed(sandbox, backend):
    sandbox._core._running.guest.reply_timeout = 0.2
    backend.agent.send_signal(signal.SIGSTOP)
    result = sandbox.run("1", timeout=0.1)
    assert (result.reason, result.state_lost, sandbox.alive) == ("timeout", True, False)
