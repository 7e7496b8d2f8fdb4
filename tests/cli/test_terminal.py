import fcntl
import os
import select
import struct
import subprocess
import termios

import pytest

from .command import ISOLATE


@pytest.fixture
def terminal():
    ours, theirs = os.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


def resize(fd, rows, columns):
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def read_until(fd, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([fd], [], [], 30)[0], seen
        seen += os.read(fd, 4096)


def test_exec_is_interactive_and_gives_the_terminal_back(terminal):
    ours, theirs = terminal
    resize(ours, 30, 100)
    settings = termios.tcgetattr(theirs)
    argv = ["setsid", "--ctty", *ISOLATE, "exec", "-e", "PS1=ready>", "bash", "--norc"]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            read_until(ours, b"ready>")
            os.write(ours, b"stty size\r")
            read_until(ours, b"30 100")
            resize(ours, 40, 90)
            os.write(ours, b"until stty size | grep ^40; do sleep 0.05; done\r")
            read_until(ours, b"40 90")
            os.write(ours, b"sh -c 'echo $((6 * 7)); exec sleep 300'\r")
            read_until(ours, b"42")
            os.write(ours, b"\x03")
            read_until(ours, b"ready>")
            os.write(ours, b"sleep 300 & exit 9\r")
            assert process.wait(30) == 9
        finally:
            process.kill()
    assert termios.tcgetattr(theirs) == settings


def test_run_lets_the_code_colour_a_terminal_but_not_drive_it(terminal):
    ours, theirs = terminal
    argv = [*ISOLATE, "run", "-c", r"print('\x1b[31mred\x1b[2J\u202e')"]
    subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=theirs, check=True)
    read_until(ours, b"\x1b[31mred" + rb"\x1b[2J\u202e")
