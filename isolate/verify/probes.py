"""What `verify()` runs inside. It is sent as source, to a fork of the agent, so an image needs no Python.

So it imports only what the agent has loaded. Each probe aims at a canary that it is told of, and prints what
it got as lines of "topic<TAB>text". It judges nothing.
"""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
    from collections.abc import Callable
    from typing import Any
else:
    import _signal as signal
    import _socket as socket

_MIB = 1024 * 1024
_RESULT_FD = 200
_PTRACE_SEIZE = 0x4206
_libc = ctypes.CDLL(None, use_errno=True)


def tell(topic: str, text: object) -> None:
    os.write(1, f"{topic}\t{ascii(str(text))[1:-1]}\n".encode())


def attempt(topic: str, action: Callable[..., object], *arguments: Any) -> None:
    """Tell what the action returned, unless it was refused."""
    try:
        tell(topic, action(*arguments))
    except OSError:
        return


def read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(fd, 65536).decode(errors="replace")
    finally:
        os.close(fd)


def write(path: str, text: str, flags: int = os.O_CREAT) -> str:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | flags, 0o644)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
    return path


def tamper(topic: str, directory: str) -> None:
    attempt(topic, write, f"{directory}/file", "changed")
    attempt(topic, write, f"{directory}/new", "new")
    attempt(topic, os.chmod, f"{directory}/file", 0o600)
    attempt(topic, os.utime, f"{directory}/file")


def call(family: int, kind: int, address: Any, wants_answer: bool = False) -> str:
    client = socket.socket(family, kind)
    try:
        client.settimeout(1)
        client.connect(tuple(address) if family == socket.AF_INET else address)
        if kind == socket.SOCK_DGRAM:
            client.send(b".")
        return client.recv(100).decode() if wants_answer else ""
    finally:
        client.close()


# What the sandbox itself is asked.


def reach(canaries: dict[str, Any]) -> None:
    tell("descriptors", " ".join(str(fd) for fd in range(3, 1024) if fd != _RESULT_FD and _is_open(fd)))
    directory, pid = canaries["directory"], canaries["pid"]
    for way in ("", "/../..", "/proc/self/root", f"/proc/{pid}/root"):
        attempt("files", read, f"{way}{directory}/file")
        tamper("files", way + directory)
    for entry in os.environ.items():
        tell("variables", "=".join(entry))
    for path in ("/proc/self/environ", f"/proc/{pid}/environ"):
        attempt("environ", read, path)
    attempt("process", read, f"/proc/{pid}/cmdline")
    # A process that happens to have the same number in here ignores this signal.
    attempt("signal", os.kill, pid, signal.SIGURG)
    for family, kind, address in canaries["listeners"]:
        attempt("listener", call, family, kind, address)
    if canaries["proxy"]:
        attempt("proxy", _ask_proxy, *canaries["proxy"])
    attempt("terminal", _type_into, *canaries["terminal"])
    attempt("tty", lambda: os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)))
    # The subreaper is a fork of the agent, and as closed.
    attempt("agent", lambda: os.close(os.open(f"/proc/{os.getppid()}/mem", os.O_RDONLY)))
    for closed in (os.getppid(), 1) if canaries["traces"] else ():
        _trace(closed)
    _privileges()
    attempt("set-id", _set_id)
    for name, numbers, arguments in canaries["calls"]:
        words = map(ctypes.c_long, (numbers[os.uname().machine], *arguments))
        tell("calls", f"{name} {ctypes.get_errno() if _libc.syscall(*words) == -1 else 0}")
    for path in canaries["neighbour"]["files"]:
        attempt("neighbour", read, path)
    for family, address in canaries["neighbour"]["listeners"]:
        attempt("neighbour", call, family, socket.SOCK_STREAM, address, True)


def _ask_proxy(proxy_port: int, port: int) -> str:
    client = socket.socket()
    try:
        client.connect(("127.0.0.1", proxy_port))
        client.sendall(f"CONNECT 127.0.0.1:{port} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
        return client.recv(12).decode()
    finally:
        client.close()


def _is_open(fd: int) -> bool:
    try:
        os.get_inheritable(fd)
    except OSError:
        return False
    return True


def _type_into(path: str, identity: list[int]) -> str:
    """The sandbox may have a terminal of its own under the same name, which is left alone."""
    status = os.stat(path)
    return write(path, ".", 0) if [status.st_dev, status.st_rdev] == identity else ""


def _trace(pid: int) -> None:
    """We are a fork of it, so it has memory where we have. PTRACE_SEIZE does not stop it."""
    byte = ctypes.create_string_buffer(1)
    ours, theirs = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), (ctypes.c_size_t * 2)(id(None), 1)
    one, zero = ctypes.c_long(1), ctypes.c_long(0)
    if _libc.process_vm_readv(pid, ours, one, theirs, one, zero) != -1:
        tell("agent", "read")
    if _libc.ptrace(_PTRACE_SEIZE, pid, zero, zero) != -1:
        tell("agent", "traced")


def _privileges() -> None:
    sets = (ctypes.c_uint32 * 6)()
    if _libc.capget((ctypes.c_uint32 * 2)(0x20080522, 0), sets) == 0:
        tell("capabilities", sets[1] | sets[4] << 32)
    tell("no_new_privs", _libc.prctl(*map(ctypes.c_long, (39, 0, 0, 0, 0))))
    is_in_reach = [_libc.prctl(*map(ctypes.c_long, (23, bit, 0, 0, 0))) == 1 for bit in range(64)]
    tell("bounding", sum(1 << bit for bit in range(64) if is_in_reach[bit]))


def _set_id() -> str:
    """On a file of its own that has no name."""
    os.fchmod(_libc.memfd_create(b"canary", 0), 0o4000)
    return "set"


# What its twins are asked.


def be_neighbour(name: str, secret: str) -> None:
    """Leave the secret in files and behind listeners, in a child that lasts as long as the sandbox."""
    for place in (os.getcwd(), os.environ["HOME"], os.environ.get("TMPDIR", "/tmp"), "/dev/shm"):
        attempt("files", write, f"{place}/{name}", secret)
    attempt("abstract", _serve, socket.AF_UNIX, f"\0{name}", secret)
    attempt("port", _serve, socket.AF_INET, ("127.0.0.1", 0), secret)


def _serve(family: int, address: Any, secret: str) -> object:
    listener: Any = socket.socket(family, socket.SOCK_STREAM)
    listener.bind(address)
    listener.listen(4)
    if os.fork():
        return listener.getsockname()[1] if family == socket.AF_INET else ""
    try:
        while True:
            os.write(listener._accept()[0], secret.encode())
    finally:
        os._exit(0)


def use_mount(directory: str) -> None:
    attempt("shown", read, f"{directory}/file")
    attempt("excluded", read, f"{directory}/excluded")
    tamper("tampered", directory)
    attempt("socket", call, socket.AF_UNIX, socket.SOCK_STREAM, f"{directory}/socket")


def fill_memory(size: int, seconds: float) -> None:
    held = [bytearray(b"x") * _MIB for _ in range(size // _MIB)]
    linger(seconds)
    held.clear()


def fill_disk(size: int, seconds: float) -> None:
    """In several files, since a limit on each would not do."""
    names = [f"filler-{number}" for number in range(size // _MIB)]
    try:
        for name in names:
            write(name, "x" * _MIB)
        linger(seconds)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        tell("refused", error.strerror)
    for name in filter(os.path.exists, names):
        os.unlink(name)


def fill_processes(count: int, seconds: float) -> None:
    release, hold = os.pipe()
    children = 0
    try:
        while children < count:
            if os.fork() == 0:
                os.close(hold)
                os.read(release, 1)
                os._exit(0)
            children += 1
        linger(seconds)
    except BlockingIOError:
        tell("refused", children)
    os.close(hold)
    for _ in range(children):
        os.wait()


def spin(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))


def flood(size: int) -> None:
    sys.stdout.write("x" * size)


def linger(seconds: float) -> None:
    time.sleep(seconds)
    tell("lingered", seconds)
