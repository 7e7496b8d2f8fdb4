"""Keeping a cell's stdout, stderr and rich outputs in order, though each has a pipe and a lane of its own.

Before the interpreter turns from one to another, it asks the agent to send all that has been written so far,
and waits until it has gone. The host then only has to note what arrives first. On the control socket, that is
MESSAGE frames with the parts of an encoded output, if there is one, and then a PING with its size. A part has
its offset in place of a channel, and the PING a ticket, with which the agent's PING answers.

A question for the host goes as an output does, but with OPEN for PING. The agent's PING then has the answer.
"""

from __future__ import annotations

import _thread
import os

from ..shared import frames
from ..shared.c_modules import socket
from ..shared.multiplexer import OUTPUTS, STDERR, STDOUT, Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .pipes import Source

# Each costs a round trip. After so many in one cell, stdout and stderr go as they come.
_MOST_TURNS = 2000
_SMALL_FRAME = 16 * 1024


class Barrier:
    """The agent's side, for one cell. `advance` is to be called whenever the channel has changed."""

    def __init__(self, channel: Channel, sources: list[Source], answer: Callable[[bytes], None]) -> None:
        self._channel, self._sources, self._answer = channel, sources, answer
        self._output = bytearray()
        self._whole = b""
        self._ticket: int | None = None
        self._awaits_host = False
        self._hosts_answer = b""

    def take(self, offset: int, part_of_output: bytes) -> None:
        self._output[offset:] = part_of_output

    def begin(self, ticket: int, size: int, is_question: bool) -> None:
        """`size` is that of the output. Any more is left over from one that was interrupted."""
        if size:
            self._whole += frames.pack(
                frames.OPEN if is_question else frames.DATA, ticket, 0, self._output[:size]
            )
        self._output.clear()
        self._ticket, self._awaits_host, self._hosts_answer = ticket, is_question, b""
        for source in self._sources:
            source.pause()

    def take_answer(self, ticket: int, piece: bytes, is_last: bool) -> None:
        if ticket == self._ticket:
            self._hosts_answer += piece
            self._awaits_host = not is_last

    def advance(self, hurry: bool) -> None:
        """With `hurry`, nothing is waited for: the cell is to end, and the host may not be reading."""
        if self._ticket is None or not (hurry or self._is_sent(STDOUT, STDERR)):
            return
        if self._whole:
            self._channel.write(OUTPUTS, self._whole)
            self._whole = b""
        if hurry or (self._is_sent(OUTPUTS) and not self._awaits_host):
            for source in self._sources:
                source.unpause()
            ticket, self._ticket = self._ticket, None
            self._answer(
                frames.pack(frames.PING, ticket, 0, b"" if self._awaits_host else self._hosts_answer)
            )

    def _is_sent(self, *lanes: int) -> bool:
        return not any(self._channel.lanes[lane].buffer for lane in lanes)


class Order:
    """The interpreter's side. Only the stream that was not written last has its `write` wrapped, so a cell
    that just prints pays nothing."""

    def __init__(self, control: socket.socket, decoder: frames.Decoder, stdout: Any, stderr: Any) -> None:
        self._control = control
        self._decoder = decoder
        self._streams = (stdout, stderr)
        self._wrappers = (self._wrapper(0), self._wrapper(1))
        self._pid = os.getpid()
        self._lock = _thread.RLock()
        self._is_open = self._is_asking = False
        self._ticket = self._turns = self._current = 0
        self._turn_to(0)

    def open(self) -> None:
        self._is_open, self._turns = True, 0
        if self._current:
            self._turn_to(0)

    def close(self) -> None:
        """From here until the next cell, other threads leave the control socket alone."""
        self._is_open = False
        if os.getpid() == self._pid:
            with self._lock:
                pass

    def send(self, output: bytes = b"") -> bool:
        """Send what has been written so far, and then `output`. Return false if that cannot be done now."""
        return self._exchange(frames.PING, output) is not None

    def ask(self, question: bytes) -> bytes | None:
        """The host's answer, if there is one."""
        return self._exchange(frames.OPEN, question)

    def _exchange(self, kind: int, content: bytes) -> bytes | None:
        if os.getpid() != self._pid:
            return None
        for stream in self._streams:
            try:
                stream.flush()
            except Exception:
                continue  # the code may have closed it
        with self._lock:
            if self._is_asking or not self._is_open:  # the first, in a signal handler
                return None
            self._is_asking = True
            try:
                return self._round_trip(kind, content)
            finally:
                self._is_asking = False

    def _round_trip(self, kind: int, content: bytes) -> bytes | None:
        self._ticket = (self._ticket + 1) % 2**32
        # A frame at a time, so that an interrupt does not leave half of one. A small one is written whole.
        for at in range(0, len(content), _SMALL_FRAME):
            self._control.sendall(frames.pack(frames.MESSAGE, at, 0, content[at : at + _SMALL_FRAME]))
        self._control.sendall(frames.pack(kind, self._ticket, 0, len(content).to_bytes(4, "big")))
        while data := self._control.recv(_SMALL_FRAME):
            for _, ticket, _, answer in self._decoder.feed(data):
                if ticket == self._ticket:  # and not an earlier one, whose wait was interrupted
                    return answer
        return None

    def _wrapper(self, index: int) -> Callable[[str], int]:
        stream = self._streams[index]
        plain_write: Callable[[str], int] = stream.write

        def write(text: str) -> int:
            if self._current != index:
                self._turns += 1
                if self._turns <= _MOST_TURNS:
                    self.send()
                self._turn_to(index)
            return plain_write(text)

        return write

    def _turn_to(self, index: int) -> None:
        self._current = index
        own = vars(self._streams[index])
        if own.get("write") is self._wrappers[index]:  # and not one that the code has put there
            own.pop("write", None)
        vars(self._streams[1 - index]).setdefault("write", self._wrappers[1 - index])
