"""Descriptors joined to lanes, with back-pressure both ways."""

from __future__ import annotations

import fcntl
import os

from ..shared import frames
from ..shared.multiplexer import STDIN, Channel
from .loop import READ, WRITE, Loop

_F_SETPIPE_SZ = 1031
_NARROW_PIPE = 64 * 1024
_LARGEST_PIPE = 1024 * 1024
_END_OF_TERMINAL_INPUT = b"\x04"


def _widen(fd: int) -> None:
    """Only once a pipe proves to carry bulk, since each user has an allowance of pipe memory."""
    # Once glibc has freed a block this large, it keeps a full lane's memory and does not fault it in anew.
    bytes(4 * _LARGEST_PIPE)
    resize(fd, frames.MAX_DATA)


def resize(fd: int, size: int) -> None:
    try:
        fcntl.fcntl(fd, _F_SETPIPE_SZ, size)
    except OSError:
        pass  # a terminal, or the allowance is used up


class Source:
    """Copies a descriptor to a lane. With no channel it discards, so that background writers go on."""

    def __init__(self, loop: Loop, fd: int, lane: int, channel: Channel | None = None) -> None:
        self.channel = channel
        self.open = True
        self._loop = loop
        self.fd = fd
        self.lane = lane
        self._held = self._paused = False
        os.set_blocking(fd, False)
        loop.watch(fd, READ, self._on_readable)

    def resume(self) -> None:
        """Read again, if the lane has drained."""
        if self._held and self.open and not self._paused and not self._backed_up():
            self._held = False
            self._loop.watch(self.fd, READ, self._on_readable)

    def release(self) -> None:
        """Pass on what has been written so far, and discard what comes later."""
        self._drain()
        self.channel = None
        self.unpause()

    def pause(self) -> None:
        """Pass on what has been written so far, and leave what comes later in the pipe."""
        if not self._paused:
            self._drain()
        if self.open:
            self._held = self._paused = True
            self._loop.unwatch(self.fd, READ)

    def unpause(self) -> None:
        self._paused = False
        self.resume()

    def _drain(self) -> None:
        # Bounded, since a background child may write for ever.
        left = _LARGEST_PIPE
        while left > 0 and (copied := self._copy()):
            left -= copied

    def _backed_up(self) -> bool:
        return self.channel is not None and len(self.channel.lanes[self.lane].buffer) >= frames.MAX_DATA

    def _on_readable(self) -> None:
        channel = self.channel
        self._copy()
        if not self.open:
            if channel and channel.on_change:
                channel.on_change()
        elif self._backed_up():
            self._held = True
            self._loop.unwatch(self.fd, READ)

    def _copy(self) -> int:
        if not self.open:
            return 0
        try:
            data = os.read(self.fd, frames.MAX_DATA)
        except BlockingIOError:
            return 0
        except OSError:  # a terminal ends with EIO
            data = b""
        if not data:
            self.open = False
            self._loop.unwatch(self.fd, READ)
            os.close(self.fd)
        elif self.channel:
            if len(data) == _NARROW_PIPE:
                _widen(self.fd)
            self.channel.write(self.lane, data)
        return len(data)


class Sink:
    """Copies a channel's stdin to a descriptor."""

    def __init__(self, loop: Loop, fd: int, channel: Channel, *, terminal: bool = False) -> None:
        self._loop = loop
        self._fd = fd
        self._channel = channel
        self._terminal = terminal
        self._is_narrow = True
        self._open = True
        os.set_blocking(fd, False)

    def flush(self) -> None:
        lane = self._channel.lanes[STDIN]
        if self._terminal and lane.ended:
            lane.buffer += _END_OF_TERMINAL_INPUT
            self._terminal = False
        if self._open and self._is_narrow and len(lane.buffer) > _NARROW_PIPE:
            self._is_narrow = False
            _widen(self._fd)
        if self._open:
            try:
                self._channel.pass_on(STDIN, lambda data: os.write(self._fd, data))
            except BlockingIOError:
                self._loop.watch(self._fd, WRITE, self.flush)
                return
            except OSError:
                self.close()
        if lane.ended:
            self.close()
        if self._open:
            self._loop.unwatch(self._fd, WRITE)
        else:  # Nobody reads any more. Taking the data keeps the host's writes from blocking.
            self._channel.pass_on(STDIN, len)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.unwatch(self._fd, WRITE)
            os.close(self._fd)
