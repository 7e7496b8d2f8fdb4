"""One running VMM, seen from outside: its console, its API socket, and the way to its agent."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from ...errors import printable
from ..base import DescriptorStream
from . import control, init
from .jail import API_SOCKET, HOME, Jail
from .spec import KERNEL_ARGUMENTS, Size

KERNEL = "kernel"

_INITRAMFS, _VSOCK = "initramfs", "vsock"
_GUEST_CID = 3
_TAIL = 3000
_LONGEST_CONFIRMATION = 32


class Silence(Exception):
    """The VMM exited, or the deadline passed, before the expected thing happened."""

    def __init__(self, exited: bool) -> None:
        self.exited = exited


class Console:
    """The serial port and the VMM's log. Once nobody waits on it the pipe fills, and the rest is dropped."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._tail = b""
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def listen(self, seconds: float) -> None:
        if self._poll.poll(seconds * 1000):
            data = os.read(self._fd, 65536)
            if not data:
                raise Silence(exited=True)
            self._tail = self._tail[-_TAIL:] + data

    def wait_for(self, words: str, deadline: float) -> None:
        while words.encode() not in self._tail:
            if (left := deadline - time.monotonic()) <= 0:
                raise Silence(exited=False)
            self.listen(left)

    def tail(self) -> str:
        with contextlib.suppress(Silence):
            self.listen(0)
        return printable(self._tail[-_TAIL:].decode(errors="replace").replace("\r\n", "\n").strip())


class Machine:
    def __init__(self, jail: Jail, console: Console, cleanup: ExitStack) -> None:
        self.jail = jail
        self.console = console
        self._stream = cleanup.enter_context(ExitStack())

    def boot(self, size: Size, initramfs: bytes, drives: Sequence[tuple[str, bool]], deadline: float) -> None:
        """`drives` are files in the VM's directory, each with whether the guest may write to it."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(_INITRAMFS, flags, dir_fd=self.jail.home), "wb") as file:
            os.fchmod(file.fileno(), 0o444)
            file.write(initramfs)
        while True:  # the socket's name appears a moment before it listens
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), self._dial(API_SOCKET):
                break
            self._pause(deadline)
        with self._socket_path(API_SOCKET) as path, control.api(path, deadline - time.monotonic()) as api:
            api.machine_config.put(vcpu_count=size.cpus, mem_size_mib=size.memory_mib)
            api.boot.put(
                kernel_image_path=f"{HOME}/{KERNEL}",
                initrd_path=f"{HOME}/{_INITRAMFS}",
                boot_args=" ".join(KERNEL_ARGUMENTS),
            )
            for name, writable in drives:
                api.drive.put(
                    drive_id=name,
                    path_on_host=f"{HOME}/{name}",
                    is_root_device=False,
                    is_read_only=not writable,
                )
            api.vsock.put(guest_cid=_GUEST_CID, uds_path=f"{HOME}/{_VSOCK}")
            api.actions.put(action_type="InstanceStart")
        os.unlink(_INITRAMFS, dir_fd=self.jail.home)

    def connect(self, deadline: float) -> DescriptorStream:
        """A stream to the agent, in place of any earlier one."""
        self._stream.close()
        while True:
            with ExitStack() as attempt, contextlib.suppress(OSError):
                stream = attempt.enter_context(self._dial(_VSOCK))
                stream.sendall(b"CONNECT %d\n" % init.PORT)
                if _is_greeted(stream, deadline):
                    self._stream.push(attempt.pop_all())
                    return DescriptorStream(stream.fileno(), stream.fileno())
            self._pause(deadline)

    def last_words(self) -> str:
        words = "\n".join(filter(None, [self.console.tail(), self.jail.compartment.last_words()]))
        return f"Firecracker's console ended with:\n{words}" if words else "Firecracker's console is empty."

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise Silence(exited=False)
        self.console.listen(0.002)

    @contextlib.contextmanager
    def _socket_path(self, name: str) -> Iterator[str]:
        """The VMM owns the directory. A link that it left there could lead to a socket of the host's."""
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.jail.home)
        try:
            if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                raise control.Refusal(f"{name} is not a socket")
            yield f"/proc/self/fd/{fd}"
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _dial(self, name: str) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(1)
            with self._socket_path(name) as path:
                peer.connect(path)
            yield peer


def _is_greeted(stream: socket.socket, deadline: float) -> bool:
    """Firecracker confirms with a line, and then the agent greets. It says no more until it is spoken to."""
    answer = b""
    while not answer.endswith(b"\n" + init.GREETING):
        stream.settimeout(max(deadline - time.monotonic(), 0.001))
        more = stream.recv(_LONGEST_CONFIRMATION - len(answer))
        if not more:
            return False
        answer += more
    return answer.startswith(b"OK ")
