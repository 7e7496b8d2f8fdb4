"""Run a program that ends when its owner does, even if the owner is killed.

This file is also the keeper: a script that stands between the two, and watches a pipe that only the
owner can write to. PR_SET_PDEATHSIG would follow the owner's thread instead, and exists only on Linux.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO

_GRACE_SECONDS = 10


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

    The process returned is the keeper, which exits when the program does, with its status.
    """
    keeper = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, remove, *argv],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=env,
        start_new_session=True,  # A signal to the owner's group must not take the keeper first.
    )
    cleanup.enter_context(keeper)
    # Closing the pipe is not enough while a fork of the owner holds it too.
    cleanup.callback(_ask_to_stop, keeper)
    return keeper


def _ask_to_stop(keeper: subprocess.Popen[bytes]) -> None:
    assert keeper.stdin
    with contextlib.suppress(BrokenPipeError):
        if keeper.poll() is None:
            os.write(keeper.stdin.fileno(), b"\0")


def _stop_with_owner(program: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(program.pid, signal.SIGTERM)
        threading.Event().wait(_GRACE_SECONDS)
        os.killpg(program.pid, signal.SIGKILL)


def _keep(remove: str, *argv: str) -> int:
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
    sys.exit(_keep(*sys.argv[1:]))
