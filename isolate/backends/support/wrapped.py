"""Starting the agent under another program, such as bubblewrap, that builds a wall on the host's kernel."""

from __future__ import annotations

import os
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from ...errors import BackendUnavailableError, PolicyError, UnsupportedError, printable
from ...host import sockets
from ...linux import mounts, pidfds
from ...linux.meter import Meter
from ...linux.procfs import NAMESPACES
from ...plan import Plan
from ...plan.host import python_environment
from ...plan.layout import is_within
from ...shared import landlock, libc
from ..base import DescriptorStream, Guest, Wall
from . import bundle
from .limits import hold_limits

_SECONDS_TO_START = 120
_CREDENTIALS = struct.Struct("iII")
# The kernel attaches the sender's process id, as the host numbers it.
_GREETING = "import os; os.write(1, b'.'); "


def agent_command(python: str) -> list[str]:
    """The command that becomes the agent. It reads `agent_bundle()` from stdin, and then serves on stdio."""
    return bundle.command([python], "guest.agent:main")


def agent_bundle() -> bytes:
    """The agent's code, for `Guest.preamble`."""
    return bundle.pack()


def open_source(source: str, cleanup: ExitStack) -> int:
    """A descriptor of a bind's source, reached through no link. Mount that, since a path can be swapped."""
    try:
        fd = mounts.open_path(source)
    except OSError as error:
        raise PolicyError(
            f"mounts: cannot {printable(str(error.strerror))}. A source has to exist, with no link in it."
        ) from None
    cleanup.callback(os.close, fd)
    return fd


def launch_wrapped(
    plan: Plan,
    wrapper: Sequence[str],
    cleanup: ExitStack,
    *,
    pass_fds: Sequence[int] = (),
    not_covered: Mapping[str, str] | None = None,
) -> Guest:
    """Run the agent's command as the last arguments of `wrapper`, and add seccomp, Landlock and limits.

    The wrapper has to die with its parent, and to run the command as PID 1 of new namespaces of every kind,
    in `plan.layout` on a read-only tmpfs of `plan.storage_size` bytes. The host checks all but the first.
    """
    python, limits = python_in_root(plan, "this backend starts a Python in the root"), plan.policy.limits
    program, flag, loader, *arguments = agent_command(python)
    ours, theirs = sockets.pair()
    cleanup.enter_context(ours).setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    with theirs:
        argv = [*wrapper, program, flag, _GREETING + loader, *arguments]
        last_words = _start(argv, theirs.fileno(), pass_fds, cleanup)
    pid = _await_greeting(ours, wrapper[0], last_words)
    pidfd = libc.pidfd_open(pid)
    cleanup.callback(os.close, pidfd)
    cleanup.callback(pidfds.end, pidfd)
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    cleanup.callback(os.close, root)
    guest = Guest(
        stream=DescriptorStream(ours.fileno(), ours.fileno()),
        preamble=agent_bundle(),
        setup=plan.landlock_setup(landlock.abi()),
        wall=Wall(pid=pid, namespaces=NAMESPACES, root="", not_covered=not_covered or {}),
        mechanisms={"processes": "rlimit", "disk": "tmpfs"},
        last_words=last_words,
    )
    hold_limits(guest, limits, {}, Meter(root, cleanup))
    return guest


def python_in_root(plan: Plan, why: str) -> str:
    """The Python for an agent that starts in the new root. All that it loads there has to be trusted."""
    because = f"{why}, so it could run code before seccomp"
    if plan.python is None:
        raise UnsupportedError(f"image: {because}. Use backend='gvisor' or backend='container'.")
    for mount in plan.policy.mounts:
        if mount.mode != "copy" and is_within(mount.target, "/etc"):
            raise UnsupportedError(f"mounts: {mount.target} is in /etc, and {because}. Use mode='copy'.")
    return plan.python


def homeless_environment() -> dict[str, str]:
    """Without a home, that Python loads nothing from a mount over the guest's."""
    return {**python_environment(), "HOME": os.devnull}


def _start(argv: list[str], stream: int, pass_fds: Sequence[int], cleanup: ExitStack) -> Callable[[], str]:
    """Return what reads the wrapper's complaints."""
    # The pipe is never drained, which bounds what the wrapper can log.
    stderr, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    cleanup.callback(os.close, stderr)
    started: Future[subprocess.Popen[bytes]] = Future()

    def be_parent() -> None:
        """A wrapper knows of no lifeline, only of its parent, and to the kernel that is a thread.

        This one lasts as long as the wrapper, or the caller.
        """
        try:
            process = subprocess.Popen(
                argv,
                stdin=stream,
                stdout=stream,
                stderr=theirs,
                pass_fds=pass_fds,
                env=homeless_environment(),
                cwd="/",
                start_new_session=True,
            )
        except Exception as error:
            started.set_exception(error)
            return
        finally:
            os.close(theirs)
        started.set_result(process)
        process.wait()

    def stop() -> None:
        if not started.exception():
            started.result().kill()
        parent.join()

    def last_words() -> str:
        with suppress(BlockingIOError):
            return printable(os.read(stderr, 65536).decode(errors="replace").strip()[-2000:])
        return ""

    parent = threading.Thread(target=be_parent, name="isolate-wrapper", daemon=True)
    parent.start()
    cleanup.callback(stop)
    if error := started.exception():
        raise BackendUnavailableError(f"{argv[0]} cannot be run: {error}.", "Install it.")
    return last_words


def _await_greeting(stream: socket.socket, wrapper: str, last_words: Callable[[], str]) -> int:
    stream.settimeout(_SECONDS_TO_START)
    try:
        greeting, attached, _, _ = stream.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    except (TimeoutError, ConnectionError):
        greeting = b""
    if not greeting:
        raise BackendUnavailableError(
            f"{wrapper} did not start the agent. {last_words()}".strip(),
            "Act on its message, or choose another backend.",
        )
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
    pid: int = _CREDENTIALS.unpack(attached[0][2])[0]
    return pid
