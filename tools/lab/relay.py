"""Passing the command's output on, and learning its exit code."""

from __future__ import annotations

import selectors
import socket
import sys
import time
from contextlib import suppress
from typing import BinaryIO

from .plan import DeadlineError, LabError, Plan

_CODE_DIGITS = 3
_SECONDS_BETWEEN_NUDGES = 1
_XON = b"\x11"  # A terminal neither keeps nor echoes it.


class Stream:
    """One output stream, which the guest ends with a marker and the exit code."""

    def __init__(self, marker: bytes, sink: BinaryIO) -> None:
        self._marker = marker
        self._sink = sink
        self._held = b""
        self.exit_code: int | None = None

    def feed(self, data: bytes) -> None:
        if self.exit_code is not None:
            return
        data = self._held + data
        cut = data.find(self._marker)
        if cut < 0:  # Hold back only what could be the start of the marker.
            tails = range(max(len(data) - len(self._marker), 0), len(data) + 1)
            cut = next(start for start in tails if self._marker.startswith(data[start:]))
        self._sink.write(data[:cut])
        self._sink.flush()
        self._held = data[cut:]
        code = self._held[len(self._marker) :][:_CODE_DIGITS]
        if len(code) == _CODE_DIGITS:
            self.exit_code = int(code)


def relay(plan: Plan, marker: str, out: socket.socket, err: socket.socket, console: socket.socket) -> int:
    deadline = time.monotonic() + plan.timeout
    stdout, stderr = (Stream(marker.encode(), file.buffer) for file in (sys.stdout, sys.stderr))
    tail = b""
    with selectors.DefaultSelector() as selector:
        for channel, stream in ((out, stdout), (err, stderr), (console, None)):
            selector.register(channel, selectors.EVENT_READ, (channel, stream))
        while stdout.exit_code is None or stderr.exit_code is None:
            if not selector.get_map():
                raise LabError(
                    f"The machine stopped before the command ended.{_excerpt(tail)}",
                    "Run again with --console to see all of the boot.",
                )
            if time.monotonic() > deadline:
                raise DeadlineError(
                    f"The command did not end within {plan.timeout:g} s.{_excerpt(tail)}", "Raise --timeout."
                )
            if not (ready := selector.select(_SECONDS_BETWEEN_NUDGES)):
                _nudge(console)
            for key, _ in ready:
                channel, stream = key.data
                if not (data := _receive(channel)):
                    selector.unregister(channel)
                elif stream:
                    stream.feed(data)
                else:
                    tail = (tail + data)[-4000:]
                    if plan.show_console:
                        print(_printable(data), end="", file=sys.stderr, flush=True)
    return stdout.exit_code


def _nudge(console: socket.socket) -> None:
    """While a nested guest runs, QEMU can lose an interrupt, and the kernel then sleeps until the next.

    If it was the timer's, none would follow. A byte for the serial port causes one.
    """
    with suppress(BlockingIOError, ConnectionError):
        console.send(_XON, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _receive(channel: socket.socket) -> bytes:
    try:
        return channel.recv(65536)
    except ConnectionResetError:  # QEMU exited with a nudge unread.
        return b""


def _excerpt(console: bytes) -> str:
    return f" The console ended with:\n{_printable(console).strip()}" if console.strip() else ""


def _printable(data: bytes) -> str:
    return "".join(c for c in data.decode(errors="replace") if c.isprintable() or c in "\n\t")
