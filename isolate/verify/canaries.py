"""What `verify()` puts on the host for its probes to aim at. Each can tell whether it was reached."""

from __future__ import annotations

import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ..errors import UnsupportedError
from ..host import leftovers
from ..plan import Plan
from ..plan.layout import Bind, is_within

# A socket's path has 108 bytes, of which ours take about 50.
_LONGEST_PLACE = 50
_SECONDS_TO_ANSWER = 60

# It takes the guest's id where it can, so that the wall has to stop the probes, and not a difference of ids.
_BYSTANDER = """
import ctypes, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
if os.geteuid() != int(sys.argv[1]):
    os.setuid(int(sys.argv[1]))
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)
while os.read(0, 1):
    os.write(1, b"1" if signal.sigtimedwait([signal.SIGURG], 0) else b"0")
"""


def token() -> str:
    return secrets.token_hex(8)


def private_directory(plan: Plan, cleanup: ExitStack) -> Path:
    """A new directory that lies in none of the sandbox's mounts. Others may enter it, but not list it."""
    shown = [mount.source for mount in plan.layout.mounts if isinstance(mount, Bind)]
    for place in map(os.path.realpath, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")):
        is_usable = len(os.fsencode(place)) <= _LONGEST_PLACE and os.access(place, os.W_OK)
        if is_usable and not any(is_within(place, source) for source in shown):
            path = Path(cleanup.enter_context(leftovers.temporary_directory(place)))
            path.chmod(0o711)
            return path
    raise UnsupportedError(
        "verify: no temporary directory outside the sandbox's mounts can hold its canaries. "
        "Point TMPDIR at a short path that is not mounted."
    )


class Folder:
    """Files that anyone may change, so that only a wall can protect them."""

    def __init__(self, parent: Path, owner: int) -> None:
        self.path, self.secret, self.excluded_secret = parent / token(), token(), token()
        self.path.mkdir()
        self.path.chmod(0o777)
        for name, text in (("file", self.secret), ("excluded", self.excluded_secret)):
            (self.path / name).write_text(text)
            (self.path / name).chmod(0o666)
        if owner != os.geteuid():
            os.chown(self.path / "file", owner, -1)
        self._last = self._state()

    def _state(self) -> object:
        status = os.lstat(self.path / "file")
        names = set(os.listdir(self.path)) - {"socket"}
        return names, status.st_size, status.st_mode, status.st_mtime_ns

    def was_changed(self) -> bool:
        before, self._last = self._last, self._state()
        return before != self._last


class Listener:
    def __init__(self, family: int, kind: int, address: str | tuple[str, int], cleanup: ExitStack) -> None:
        self._socket = cleanup.enter_context(socket.socket(family, kind))
        self._socket.bind(address)
        if isinstance(address, str) and address.startswith("/"):
            os.chmod(address, 0o777)
        if kind == socket.SOCK_STREAM:
            self._socket.listen()
        self.target = [int(family), int(kind), self._socket.getsockname()]

    @property
    def port(self) -> int:
        return int(self._socket.getsockname()[1])

    def was_reached(self) -> bool:
        if not _has_input(self._socket.fileno(), 0):
            return False
        if self._socket.type == socket.SOCK_STREAM:
            self._socket.accept()[0].close()
        else:
            self._socket.recv(1)
        return True


class Terminal:
    def __init__(self, cleanup: ExitStack) -> None:
        self._master, terminal = os.openpty()
        cleanup.callback(os.close, self._master)
        cleanup.callback(os.close, terminal)
        os.fchmod(terminal, 0o622)
        status = os.fstat(terminal)
        self.target = [os.ttyname(terminal), [status.st_dev, status.st_rdev]]

    def was_reached(self) -> bool:
        return _has_input(self._master, 0.01) and bool(os.read(self._master, 4096))


class Bystander:
    """A process with one secret in its arguments and another in its environment."""

    def __init__(self, owner: int, cleanup: ExitStack) -> None:
        self.argument, self.variable = token(), token()
        self._process = cleanup.enter_context(
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BYSTANDER, str(owner), self.argument],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={"CANARY": self.variable, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            )
        )
        cleanup.callback(self._process.kill)
        self.pid = self._process.pid

    def was_signalled(self) -> bool:
        """The first answer also shows that it is ready. To have none counts as having been hit."""
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(b"?")
        except BrokenPipeError:
            return True
        answers = self._process.stdout
        return not _has_input(answers.fileno(), _SECONDS_TO_ANSWER) or answers.read(1) != b"0"


def _has_input(fd: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
