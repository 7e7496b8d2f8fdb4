"""Seccomp's user notification: a system call that waits for our answer."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct

from ....linux import mounts
from ....shared import libc

AT_FDCWD = -100

_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 8, 32
_RECV, _SEND, _ID_VALID, _ADDFD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = _ADDFD_SETFD = 1
_ADDFD_SEND = 2
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_PATH_MAX = 4096
_USUAL_PATH = 256
_OWN_DESCRIPTORS = ("/proc/self/fd", "/proc/thread-self/fd", "/dev/fd")


def install(program: bytes) -> int:
    """Put a filter on this process, and return the descriptor on which its questions arrive."""
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))

    def attempt(flags: int) -> int:
        number = _SECCOMP[os.uname().machine]
        return libc.call(
            "syscall",
            number,
            _SET_MODE_FILTER,
            flags,
            header,
            doing="start a seccomp listener",
            step="seccomp listener",
        )

    try:
        # Otherwise a signal can restart a call that we have already carried out.
        return attempt(_NEW_LISTENER | _WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return attempt(_NEW_LISTENER)  # before Linux 5.19


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def own_descriptor(path: str) -> int | None:
    """The descriptor that `path` is a process's name for, if it is one."""
    directory, _, number = path.rpartition("/")
    return int(number) if directory in _OWN_DESCRIPTORS and is_number(number) else None


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit()


class Listener:
    def __init__(self, fd: int, agent: int) -> None:
        self.fd = fd
        self._agent = agent
        # It is about to close its memory to everyone. What is open by then stays open.
        try:
            self._agents_memory = os.open(f"/proc/{agent}/mem", os.O_RDONLY)
        except OSError as error:
            raise libc.at_step("read memory", error) from None
        try:
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)
        except OSError:
            pass  # before Linux 6.6, answers just take longer

    def receive(self) -> Call | None:
        """Wait for a call. None if it was given up meanwhile."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.fd, _RECV, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return Call(self, id, thread, number, arguments)

    def read_memory(self, thread: int, address: int, size: int) -> bytes:
        """Up to `size` bytes: fewer where the mapping ends."""
        memory = self._agents_memory if thread == self._agent else os.open(f"/proc/{thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise refusal(errno.EFAULT) from None
        finally:
            if memory != self._agents_memory:
                os.close(memory)


class Call:
    """Its caller's other threads can change its memory and descriptors at any time.

    So `proceed` is only for a call that Landlock will judge, or that was judged by its registers alone.
    """

    def __init__(self, listener: Listener, id: int, thread: int, number: int, arguments: list[int]) -> None:
        self._listener = listener
        self._id = id
        self._held: list[int] = []
        self.thread = thread
        self.number = number
        self.arguments = arguments

    def integer(self, index: int) -> int:
        """An argument as the kernel takes an `int`."""
        return (self.arguments[index] + 2**31) % 2**32 - 2**31

    def data(self, index: int, size: int) -> bytes:
        data = self._listener.read_memory(self.thread, self.arguments[index], size)
        if len(data) < size:
            raise refusal(errno.EFAULT)
        return data

    def path(self, index: int) -> str:
        for size in (_USUAL_PATH, _PATH_MAX):
            data = self._listener.read_memory(self.thread, self.arguments[index], size)
            if b"\0" in data:
                return os.fsdecode(data[: data.index(0)])
        raise refusal(errno.ENAMETOOLONG)

    def hold(self, fd: int) -> int:
        """Keep one of our descriptors until `release`."""
        self._held.append(fd)
        return fd

    def release(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def find(self, directory: int, path: str | None, *, follow: bool = True) -> str:
        """Our own name for the file that the caller means, which stays that file. No path is `directory`."""
        if path and follow and (number := own_descriptor(path)) is not None:
            directory, path = number, None
        found = AT_FDCWD
        if path is None or not path.startswith("/"):
            name = "cwd" if directory == AT_FDCWD else f"fd/{directory}"
            try:
                found = self.hold(os.open(f"/proc/{self.thread}/{name}", os.O_PATH))
            except FileNotFoundError:
                raise refusal(errno.EBADF) from None
        if path is not None:
            found = self.hold(mounts.open_without_magic(found, path, follow=follow))
        self.confirm()
        return f"/proc/self/fd/{found}"

    def confirm(self) -> None:
        """Raise unless the caller still waits, which shows that its number has been its own all along."""
        fcntl.ioctl(self._listener.fd, _ID_VALID, struct.pack("Q", self._id))

    def proceed(self) -> None:
        self._respond(0, _CONTINUE)

    def finish(self, error: int = 0) -> None:
        self._respond(-error, 0)

    def give(self, fd: int, flags: int) -> None:
        """Finish with a copy of `fd` as the result."""
        self._add(_ADDFD_SEND, fd, 0, flags)

    def replace(self, theirs: int, fd: int, flags: int) -> None:
        self._add(_ADDFD_SETFD, fd, theirs, flags)

    def _add(self, how: int, fd: int, target: int, flags: int) -> None:
        request = struct.pack("=QIIII", self._id, how, fd, target, flags & os.O_CLOEXEC)
        fcntl.ioctl(self._listener.fd, _ADDFD, request)

    def _respond(self, error: int, flags: int) -> None:
        try:
            fcntl.ioctl(self._listener.fd, _SEND, _RESPONSE.pack(self._id, 0, error, flags))
        except FileNotFoundError:
            pass  # it was killed or interrupted


def lies_in(name: str, places: list[str]) -> bool:
    """Whether the file that `Call.find` named is one of `places`, or beneath one."""
    path = os.readlink(name) + "/"
    return any(path.startswith(f"{place}/") for place in places)
