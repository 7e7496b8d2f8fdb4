"""An open file as a call's stdin. It is read in a thread, since a pipe may never end."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import select
import socket
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from ...shared.frames import MAX_DATA
from ..drivers.in_thread import run_blocking
from .call import Call
from .exchange import write_all

_POLL_MILLISECONDS = 50


class FileFeed:
    """After `stop`, nothing more is taken from the file. An error in reading stops the call, and is kept."""

    def __init__(
        self,
        file: IO[Any],
        write: Callable[[bytes], bool],
        abort: Callable[[], None],
        ahead: Iterable[memoryview] = (),
    ) -> None:
        """`write` gets no bytes at the end, and says whether more are wanted."""
        self.failure: Exception | None = None
        self._write, self._abort = write, abort
        self._file, self._ahead = file, ahead
        self._stopped = False
        self._reading = threading.Lock()
        threading.Thread(target=self._copy, name="isolate-stdin", daemon=True).start()

    @classmethod
    def of(cls, call: Call, file: IO[Any], ahead: Iterable[memoryview] = ()) -> FileFeed:
        """`ahead` is sent first, without waiting for the file."""

        def write(data: bytes) -> bool:
            if not data:
                call.write(b"")
            return run_blocking(write_all(call, data))

        return cls(file, write, call.stop, ahead)

    def stop(self) -> None:
        with self._reading:
            self._stopped = True

    def _copy(self) -> None:
        try:
            if not all(self._write(bytes(chunk)) for chunk in self._ahead):
                return
            for data in self._from_descriptor() if _can_be_polled(self._file) else self._from_object():
                if data and not self._write(data.encode() if isinstance(data, str) else data):
                    return
            self._write(b"")
        except Exception as error:
            self.failure = error
            self._abort()

    def _from_object(self) -> Iterator[bytes | str]:
        """A read of the caller's own kind may never return, so `stop` cannot wait for one that has begun."""
        read = getattr(self._file, "read1", self._file.read)
        while not self._stopped and (data := read(MAX_DATA)):
            yield data

    def _from_descriptor(self) -> Iterator[bytes | str]:
        """Reads only when there is something to read. A read left waiting would swallow later input."""
        file, fd = self._file, self._file.fileno()
        decoder = None
        if isinstance(file, io.TextIOWrapper):
            # Only a file that has been read from refuses this, and only such a one has text in its buffer.
            try:
                file.reconfigure(errors=file.errors)
            except io.UnsupportedOperation:
                while text := self._take_buffered(file, fd):
                    yield text
            file, decoder = file.buffer, codecs.getincrementaldecoder(file.encoding)(file.errors or "strict")
        while ahead := self._take_buffered(file, fd):
            yield decoder.decode(ahead) if decoder else ahead
        read, poller = getattr(file, "read1", file.read), select.poll()
        poller.register(fd, select.POLLIN)
        while not self._stopped:
            if not poller.poll(_POLL_MILLISECONDS):
                continue
            with self._reading:
                if self._stopped:
                    return
                data = read(MAX_DATA)
            yield decoder.decode(data, final=not data) if decoder else data
            if not data:
                return

    def _take_buffered(self, file: IO[Any], fd: int) -> Any:
        """What Python has read ahead, which `poll` cannot see. Only a read that may not block finds it."""
        with self._reading:
            if self._stopped or isinstance(file, io.RawIOBase):
                return b""
            was_blocking = os.get_blocking(fd)
            os.set_blocking(fd, False)
            try:
                with contextlib.suppress(BlockingIOError):
                    return getattr(file, "read1", file.read)(MAX_DATA) or b""
                return b""
            finally:
                os.set_blocking(fd, was_blocking)


def _can_be_polled(file: IO[Any]) -> bool:
    """Whether it is a pipe, a terminal or a socket, with no layer over it that could wait for more."""
    buffered = file.buffer if isinstance(file, io.TextIOWrapper) else file
    raw = buffered.raw if isinstance(buffered, io.BufferedReader | io.BufferedRandom) else buffered
    is_plain = type(raw) is io.FileIO or type(getattr(raw, "_sock", None)) is socket.socket
    return is_plain and hasattr(select, "poll") and not stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
