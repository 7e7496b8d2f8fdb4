"""Processes that end when their owner, the caller, does, even if it is killed.

PR_SET_PDEATHSIG would follow one thread of the owner, exists only on Linux, and leaves no time to clear up.
So each process here watches a line that only the owner holds, and ends when that is cut.

- A `Helper` is a program of ours that serves all of the owner's sandboxes: the fork server, the watchdog, and
  the container backend's reaper. They stay apart, since each has something else to clear up and needs other
  rights or packages for it. Their own children have a parent with one thread, and so use PR_SET_PDEATHSIG.
- `start` runs another's program, which knows of no line. This file is then also a script that stands between.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import IO, Generic, TypeVar

_GRACE_SECONDS = 10
_SECONDS_TO_CLEAR_UP = 30
# Of helpers that no sandbox uses. The one that was used longest ago goes first.
_MOST_IDLE = 4


class Helper:
    """The line is `control`, whose other end is given as `stdout`, or else a pipe to its stdin."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        stdin: IO[bytes] | int,
        stdout: int = subprocess.DEVNULL,
        stderr: int = subprocess.DEVNULL,
        env: Mapping[str, str] | None = None,
        control: socket.socket | None = None,
    ) -> None:
        self.process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=env,
            cwd=os.sep,
            # A signal to the owner's group or console must not take the helper too.
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
        line = control or self.process.stdin
        assert line
        self._line = line
        self.is_stopped = False

    @property
    def usable(self) -> bool:
        return not self.is_stopped and self.process.poll() is None

    def stop(self) -> None:
        """Cut the line, and wait while it clears up. That ends every sandbox that it still serves."""
        self.is_stopped = True
        if isinstance(self._line, socket.socket):
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)  # a fork of the owner may hold a copy
        self._line.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_CLEAR_UP)

    def disown(self) -> None:
        """In a fork of the owner: it is not ours, neither to use nor to wait for."""
        self._line.close()
        self.process.returncode = 0


H = TypeVar("H", bound=Helper)


class Helpers(Generic[H]):
    """The owner's helpers of one kind. Each is started on first use, and again if it has died."""

    def __init__(self) -> None:
        self._helpers: dict[Hashable, H] = {}
        self._begin_afresh()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_afresh)

    def _begin_afresh(self) -> None:
        while self._helpers:
            self._helpers.popitem()[1].disown()
        self._uses: dict[object, H] = {}
        self._lock, self._starting = threading.Lock(), threading.Lock()

    def get(
        self, start: Callable[[], H], key: Hashable = None, cleanup: contextlib.ExitStack | None = None
    ) -> H:
        """Where there are many keys, give a `cleanup`: the helper counts as in use until that closes."""
        use = object() if cleanup else None
        if cleanup:
            cleanup.callback(self._release, use)
        if helper := self._take(key, use):
            return helper
        with self._starting:
            if helper := self._take(key, use):
                return helper
            with self._lock:
                dead = self._helpers.pop(key, None)
            if dead:
                dead.stop()
            helper = start()
            with self._lock:
                self._helpers[key] = self._uses[use] = helper
            return helper

    def _take(self, key: Hashable, use: object) -> H | None:
        with self._lock:
            helper = self._helpers.get(key)
            if not (helper and helper.usable):
                return None
            self._uses[use] = helper
            if len(self._helpers) > 1:
                self._helpers = {**{k: h for k, h in self._helpers.items() if k != key}, key: helper}
            return helper

    def _release(self, use: object) -> None:
        with self._lock:
            self._uses.pop(use, None)
            if len(self._helpers) <= _MOST_IDLE:
                return
            in_use = set(self._uses.values())
            idle = [key for key, helper in self._helpers.items() if helper not in in_use]
            surplus = [self._helpers.pop(key) for key in idle[:-_MOST_IDLE]]
        for helper in surplus:
            helper.stop()

    def stop(self) -> None:
        for helper in list(self._helpers.values()):
            helper.stop()


def start(
    argv: Sequence[str],
    cleanup: contextlib.ExitStack,
    *,
    stdout: IO[bytes] | int = subprocess.DEVNULL,
    stderr: IO[bytes] | int = subprocess.DEVNULL,
    env: Mapping[str, str] | None = None,
    remove: str = "",
) -> subprocess.Popen[bytes]:
    """Start `argv` until `cleanup` closes, and then delete the directory `remove`.

    The process returned is the one between, which exits when the program does, with its status.
    """
    between = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, remove, *argv],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=env,
        start_new_session=True,  # A signal to the owner's group must not take it first.
    )
    cleanup.enter_context(between)
    # Closing the pipe is not enough while a fork of the owner holds it too.
    cleanup.callback(_ask_to_stop, between)
    return between


def _ask_to_stop(between: subprocess.Popen[bytes]) -> None:
    assert between.stdin
    with contextlib.suppress(BrokenPipeError):
        if between.poll() is None:
            os.write(between.stdin.fileno(), b"\0")


def _stop_with_owner(program: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(program.pid, signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        os.killpg(program.pid, signal.SIGKILL)


def _stand_between(remove: str, *argv: str) -> int:
    try:
        program = subprocess.Popen(argv, stdin=subprocess.DEVNULL, process_group=0)
        threading.Thread(target=_stop_with_owner, args=(program,), daemon=True).start()
        status = program.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        return status if status >= 0 else 128 - status
    except OSError as error:
        print(error, file=sys.stderr)
        return 127
    finally:
        if remove:
            shutil.rmtree(remove, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_stand_between(*sys.argv[1:]))
