"""`spawn`, with pipes and with a terminal."""

import signal
import subprocess

import pytest

from isolate import SandboxClosedError
from tests.conformance.sleepers import Sleeper
from tests.waiting import eventually, seconds

WAIT = seconds(20)


def read_until(process, wanted):
    seen = b""
    while wanted not in seen:
        data = process.stdout.read1(timeout=WAIT)
        assert data, seen
        seen += data
    return seen


def test_a_conversation(sb):
    with sb.spawn(["sh", "-c", "echo $$ $ADDED $(pwd) >&2; cat; exit 3"], env={"ADDED": "a"}, cwd="/") as cat:
        assert cat.stderr.readline(timeout=WAIT) == f"{cat.pid} a /\n".encode()
        assert cat.stdin.write("one\n") == 4
        assert cat.stdout.readline(timeout=WAIT) == b"one\n"
        assert (cat.poll(), cat.returncode) == (None, None)
        cat.stdin.write(b"two\nthree\nfour")
        cat.stdin.close()
        assert cat.stdout.read(2, timeout=WAIT) == b"tw"
        assert list(cat.stdout) == [b"o\n", b"three\n", b"four"]
        assert (cat.wait(WAIT), cat.poll(), cat.returncode) == (3, 3, 3)
        assert cat.stderr.read() == b""
        with pytest.raises(ValueError, match="closed"):
            cat.stdin.write(b"late")


def test_waits_that_time_out_lose_nothing(sb):
    with sb.spawn(["sh", "-c", "printf ab; cat"]) as cat:
        assert cat.stdout.read(1, timeout=WAIT) == b"a"
        with pytest.raises(TimeoutError):
            cat.stdout.readline(timeout=0.05)
        with pytest.raises(subprocess.TimeoutExpired):
            cat.wait(0.05)
        cat.stdin.write(b"c\n")
        assert cat.stdout.readline(timeout=WAIT) == b"bc\n"


def test_a_missing_program(sb):
    with sb.spawn(["no-such-program"]) as process:
        assert process.wait(WAIT) == 127
        assert b"command not found" in process.stderr.read()
        assert process.stdout.read() == b""
        with pytest.raises(BrokenPipeError):
            process.stdin.write(bytes(4 << 20), timeout=WAIT)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_sent_at_once_reaches_the_program(sb, number):
    with sb.spawn(Sleeper().argv) as process:
        process.send_signal(number)
        assert process.wait(WAIT) == 128 + number
        process.terminate()


def test_misuse(sb):
    with sb.spawn(["cat"]) as process:
        with pytest.raises(ValueError, match="not a signal"):
            process.send_signal(-1)
        with pytest.raises(ValueError, match="pty=True"):
            process.resize(10, 10)
    with pytest.raises(ValueError, match="rows"):
        sb.spawn(["cat"], pty=True, rows=0)


@pytest.mark.parametrize("pty", [False, True])
@pytest.mark.parametrize("end", ["kill", "close"])
def test_ending_it_ends_all_that_it_started(sb, end, pty):
    sleeper = Sleeper()
    with sb.spawn(["sh", "-c", f"(setsid {sleeper} &); {sleeper}"], pty=pty) as process:
        assert sleeper.appears(sb, 2)
        getattr(process, end)()
        assert process.wait(WAIT) == 137
        assert sleeper.count(sb) == 0


def test_its_timeout_runs_while_nobody_waits(sb):
    with sb.spawn(Sleeper().argv, timeout=0.2) as process:
        assert eventually(lambda: process.returncode) == 137


def test_output_of_children_is_read_after_it_has_exited(sb):
    with sb.spawn(["sh", "-c", "exec 3<&0; cat <&3 &"]) as process:
        assert process.wait(WAIT) == 0
        process.stdin.write(b"late")
        process.stdin.close()
        assert process.stdout.read(timeout=WAIT) == b"late"


def test_unread_output_stalls_only_its_writer(sb):
    size = 8 << 20
    with sb.spawn(["dd", "if=/dev/zero", "bs=1M", "count=8"]) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(seconds(0.5))
        assert sb.run("1 + 1").value == 2
        assert len(process.stdout.read(timeout=WAIT)) == size
        assert process.wait(WAIT) == 0


def test_unread_input_stalls_only_its_writer(sb):
    with sb.spawn(Sleeper().argv) as process:
        with pytest.raises(TimeoutError):
            process.stdin.write(bytes(8 << 20), timeout=seconds(0.3))
        assert sb.run("1 + 1").value == 2


def test_endless_output_is_not_gathered_without_bound(sb):
    with sb.spawn(["cat", "/dev/zero"]) as process:
        with pytest.raises(OSError, match=r"limits\.output"):
            process.stdout.read()
        assert process.stdout.read(3) == bytes(3)


def test_a_terminal(sb):
    script = "test -t 0 -a -t 1 && echo $TERM $(stty size) >&2; read line; stty size; echo got $line; cat"
    with sb.spawn(["sh", "-c", script], pty=True, rows=30, columns=100) as process:
        assert process.stdout.readline(timeout=WAIT) == b"xterm-256color 30 100\r\n"
        process.resize(40, 120)
        process.stdin.write(b"typed\n")
        assert read_until(process, b"got typed\r\n") == b"typed\r\n40 120\r\ngot typed\r\n"
        process.stdin.close()
        assert process.wait(WAIT) == 0
        assert process.stdout.read(timeout=WAIT) == process.stderr.read(timeout=WAIT) == b""


def test_a_terminal_turns_ctrl_c_into_a_signal(sb):
    with sb.spawn(Sleeper().argv, pty=True) as process:
        process.stdin.write(b"\x03")
        assert process.wait(WAIT) == 130


def test_a_terminal_announces_its_new_size(sb):
    script = "trap 'stty size; exit' WINCH; echo ready; while :; do sleep 0.05; done"
    with sb.spawn(["sh", "-c", script], pty=True) as process:
        read_until(process, b"ready\r\n")
        process.resize(50, 60)
        assert process.stdout.read(timeout=WAIT) == b"50 60\r\n"


def test_a_terminal_loses_none_of_the_last_output(sb):
    with sb.spawn(["seq", "20000"], pty=True) as process:
        assert process.stdout.read(timeout=WAIT).split() == [b"%d" % n for n in range(1, 20001)]


def test_an_interactive_shell_has_job_control(sb):
    sleeper = Sleeper()
    with sb.spawn(["bash", "--norc", "-i"], pty=True) as shell:
        shell.stdin.write(f"{sleeper}\n")
        assert sleeper.appears(sb)
        shell.stdin.write(b"\x03")
        assert sleeper.appears(sb, 0)
        shell.stdin.write(b"exit 5\n")
        assert shell.wait(WAIT) == 5


def test_closing_the_sandbox_ends_the_handle(make):
    sandbox = make()
    with sandbox.spawn(["cat"]) as process:
        sandbox.close()
        assert process.stdout.read() == b""
        with pytest.raises(SandboxClosedError):
            process.wait()
        with pytest.raises(BrokenPipeError):
            process.stdin.write(b"x")
