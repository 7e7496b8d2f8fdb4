"""The agent's side of host tools: passes each question to the running call's channel, and the answer back."""

from __future__ import annotations

import os
import struct

from ..shared import Violation, frames
from ..shared.c_modules import socket
from ..shared.constants import MAX_IN_FLIGHT
from ..shared.multiplexer import ANSWERS, QUESTIONS, Channel
from .loop import READ, WRITE, Loop


class ToolRouter:
    """Serves one Python process and its forks. The caller passes `their_tool_socket` on, and closes it."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._channel: Channel | None = None
        self._callers: dict[int, _Caller] = {}
        self._tickets = 0
        self._tool_socket, theirs = socket.socketpair()
        self.their_tool_socket = theirs.detach()
        self._listen()

    def connect(self, channel: Channel | None) -> None:
        """Serve this call from now on, or none. Whoever still waits for the last one is cut off."""
        self._channel = channel
        for ticket in list(self._callers):
            self.hang_up(ticket)
        if self._channel:
            self._max_size = (
                self._channel.request["tools"]["max_data"] + frames.MAX_DATA
            )  # with the record around it
            self._answers = frames.Decoder(self._max_size)

    def close(self) -> None:
        self.connect(None)
        if self._tool_socket.fileno() >= 0:
            self.loop.unwatch(self._tool_socket.fileno(), READ)
            self._tool_socket.close()

    def deliver_answers(self) -> None:
        if self._channel and self._channel.lanes[ANSWERS].buffer:
            for _, ticket, _, answer in self._answers.feed(self._channel.read(ANSWERS)):
                self._callers[ticket].answer(answer)

    def ask(self, ticket: int, question: bytes) -> None:
        assert self._channel
        self._channel.write(QUESTIONS, frames.pack(frames.OPEN, ticket, payload=question))

    def hang_up(self, ticket: int) -> None:
        self._callers.pop(ticket).close()
        self._listen()

    def _listen(self) -> None:
        if len(self._callers) < MAX_IN_FLIGHT:
            self.loop.watch(self._tool_socket.fileno(), READ, self._admit)
        else:
            self.loop.unwatch(self._tool_socket.fileno(), READ)

    def _admit(self) -> None:
        try:
            knock, rights, _, _ = self._tool_socket.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            knock, rights = b"", []
        if not knock:
            self.loop.unwatch(self._tool_socket.fileno(), READ)
        for _, _, packed in rights:
            for (fd,) in struct.iter_unpack("i", packed):
                self._take(fd)

    def _take(self, fd: int) -> None:
        try:
            line = socket.socket(fileno=fd)
        except OSError:  # the code can pass any descriptor
            os.close(fd)
            return
        if not self._channel:
            line.close()
            return
        self._tickets = (self._tickets + 1) % 2**32
        self._callers[self._tickets] = _Caller(self, self._tickets, line, self._max_size)
        self._listen()


class _Caller:
    """One call of a tool. Its socket's flags are the code's to change, hence MSG_DONTWAIT throughout."""

    def __init__(self, tool_router: ToolRouter, ticket: int, line: socket.socket, max_size: int) -> None:
        self._tool_router = tool_router
        self._loop = tool_router.loop
        self._ticket = ticket
        self._line = line
        self._decoder = frames.Decoder(max_size)
        self._loop.watch(line.fileno(), READ, self._receive)

    def answer(self, answer: bytes) -> None:
        self._unsent = memoryview(frames.pack(frames.CLOSE, payload=answer))
        self._send()

    def close(self) -> None:
        for event in (READ, WRITE):
            self._loop.unwatch(self._line.fileno(), event)
        self._line.close()

    def _receive(self) -> None:
        try:
            data = self._line.recv(frames.MAX_DATA, socket.MSG_DONTWAIT)
            questions = self._decoder.feed(data)
        except BlockingIOError:
            return
        except (OSError, Violation):
            data = b""
        if not data:
            self._tool_router.hang_up(self._ticket)
        elif questions:
            self._loop.unwatch(self._line.fileno(), READ)
            self._tool_router.ask(self._ticket, questions[0][3])

    def _send(self) -> None:
        try:
            sent = self._line.send(self._unsent[: frames.MAX_DATA], socket.MSG_DONTWAIT)
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(self._unsent)
        self._unsent = self._unsent[sent:]
        if self._unsent:
            self._loop.watch(self._line.fileno(), WRITE, self._send)
        else:
            self._tool_router.hang_up(self._ticket)
