"""One running VMM, seen from outside: its console, its API socket, and the way to its agent."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ...errors import printable
from ..base import DescriptorStream
from . import control, init
from .jail import API_SOCKET, HOME, Jail
from .spec import KERNEL_ARGUMENTS, Size

KERNEL, STATE, MEMORY = "kernel", "state", "memory"

_INITRAMFS, _VSOCK = "initramfs", "vsock"
_GUEST_CID = 3
_TAIL = 3000
_FIRST_TRY = 0.02
_LONGEST_CONFIRMATION = 32


class Silence(Exception):
    """The VMM exited, or the deadline passed, before the expected thing happened."""

    def __init__(self, exited: bool) -> None:
        super().__init__("it has exited" if exited else "it did not answer in time")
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

    def boot(
        self,
        size: Size,
        initramfs: bytes,
        drives: Sequence[tuple[str, bool]],
        deadline: float,
        limiters: Mapping[str, Mapping[str, object]] | None = None,
    ) -> None:
        """`drives` are files in the VM's directory, each with whether the guest may write to it.

        `limiters` has the rate limiters of some, by name.
        """
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(_INITRAMFS, flags, dir_fd=self.jail.home), "wb") as file:
            os.fchmod(file.fileno(), 0o444)
            file.write(initramfs)
        with self._api(deadline) as api:
            api.machine_config.put(vcpu_count=size.cpus, mem_size_mib=size.memory_mib)
            api.boot.put(
                kernel_image_path=f"{HOME}/{KERNEL}",
                initrd_path=f"{HOME}/{_INITRAMFS}",
                boot_args=" ".join(KERNEL_ARGUMENTS),
            )
            for name, writable in drives:
                limiter = (limiters or {}).get(name)
                api.drive.put(
                    drive_id=name,
                    path_on_host=f"{HOME}/{name}",
                    is_root_device=False,
                    is_read_only=not writable,
                    **({"rate_limiter": limiter} if limiter else {}),
                )
            api.vsock.put(guest_cid=_GUEST_CID, uds_path=f"{HOME}/{_VSOCK}")
            api.actions.put(action_type="InstanceStart")
        os.unlink(_INITRAMFS, dir_fd=self.jail.home)

    @contextlib.contextmanager
    def paused(self, reply_timeout: float) -> Iterator[None]:
        try:
            with self._api(time.monotonic() + reply_timeout) as api:
                api.vm.patch(state="Paused")
            yield
        finally:
            with self._api(time.monotonic() + reply_timeout) as api:
                api.vm.patch(state="Resumed")

    def write_snapshot(self, state: str, memory: str, seconds: float) -> None:
        with self._api(time.monotonic() + seconds) as api:
            paths = {"snapshot_path": f"{HOME}/{state}", "mem_file_path": f"{HOME}/{memory}"}
            api.create_snapshot.put(snapshot_type="Full", **paths)

    def load_snapshot(self, deadline: float) -> None:
        with self._api(deadline) as api:
            memory = {"backend_type": "File", "backend_path": f"{HOME}/{MEMORY}"}
            api.load_snapshot.put(snapshot_path=f"{HOME}/{STATE}", mem_backend=memory, resume_vm=True)

    def freeze(self, deadline: float) -> None:
        """Stop the agent and all code, so that none runs in a copy before `thaw` has set it apart."""
        self._order(lambda: init.ORDER.pack(True, 0, b""), deadline)

    def thaw(self, deadline: float) -> None:
        self._order(lambda: init.ORDER.pack(False, time.time_ns(), os.urandom(32)), deadline)

    def connect(self, deadline: float) -> DescriptorStream:
        """A stream to the agent, in place of any earlier one."""
        self._stream.close()
        stream = self._stream.enter_context(self._reach(init.PORT, deadline))
        return DescriptorStream(stream.fileno(), stream.fileno())

    def _order(self, order: Callable[[], bytes], deadline: float) -> None:
        """Have PID 1 do something. After a snapshot the guest may drop a connection, without a word."""
        allowed = _FIRST_TRY
        while True:
            soon = min(deadline, time.monotonic() + allowed)
            with contextlib.suppress(OSError, Silence), self._reach(init.ORDERS_PORT, soon) as stream:
                stream.sendall(order())
                if stream.recv(1):
                    return
            self._pause(deadline)
            allowed *= 2

    def _reach(self, port: int, deadline: float) -> socket.socket:
        while True:
            with ExitStack() as attempt, contextlib.suppress(OSError):
                stream = attempt.enter_context(self._dial(_VSOCK))
                stream.sendall(b"CONNECT %d\n" % port)
                if _is_greeted(stream, deadline):
                    attempt.pop_all()
                    return stream
            self._pause(deadline)

    @contextlib.contextmanager
    def _api(self, deadline: float) -> Iterator[Any]:
        while True:  # the socket's name appears a moment before it listens
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), self._dial(API_SOCKET):
                break
            self._pause(deadline)
        seconds = max(deadline - time.monotonic(), 0.001)
        with self._socket_path(API_SOCKET) as path, control.api(path, seconds) as api:
            yield api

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

    def _dial(self, name: str) -> socket.socket:
        with ExitStack() as on_failure, self._socket_path(name) as path:
            peer = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            peer.settimeout(1)
            peer.connect(path)
            on_failure.pop_all()
        return peer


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
