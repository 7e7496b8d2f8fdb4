"""Joining the user's terminal to a command's own. The sandbox never holds the user's terminal itself."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import SandboxError
from ..handles.sandbox import Sandbox
from ..handles.spawned import Spawned

if TYPE_CHECKING:
    from ..service.client.processes import RemoteSpawned
    from ..service.client.sandbox import RemoteSandbox


def interact(
    sandbox: Sandbox | RemoteSandbox, argv: Sequence[str], user: str | None, timeout: float | None
) -> int:
    rows, columns = _size()
    term = {"TERM": sandbox.policy.env.get("TERM") or os.environ.get("TERM") or "xterm"}
    command = sandbox.spawn(argv, pty=True, rows=rows, columns=columns, env=term, user=user, timeout=timeout)
    settings = termios.tcgetattr(0)
    # From a thread, because a handler may run while this one is in the middle of sending.
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=command.resize, args=_size()).start())
    try:
        tty.setraw(0, termios.TCSADRAIN)
        threading.Thread(target=_forward_keys, args=(command,), daemon=True).start()
        threading.Thread(target=_end_leftovers, args=(command,), daemon=True).start()
        while data := command.stdout.read1():
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        return command.wait()
    finally:
        # Flushing drops the terminal's answers to the guest's queries, which the user's shell would read.
        termios.tcsetattr(0, termios.TCSAFLUSH, settings)
        command.close()


def _size() -> tuple[int, int]:
    size = os.get_terminal_size(1)
    return size.lines or 24, size.columns or 80


def _forward_keys(command: Spawned | RemoteSpawned) -> None:
    with contextlib.suppress(OSError, SandboxError):
        while data := os.read(0, 4096):
            command.stdin.write(data)


def _end_leftovers(command: Spawned | RemoteSpawned) -> None:
    """A background job would hold the terminal open after its shell has exited."""
    with contextlib.suppress(OSError, SandboxError):
        command.wait()
        command.kill()
