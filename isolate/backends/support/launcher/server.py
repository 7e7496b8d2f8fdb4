"""The fork server. Its stdin holds the bundle that it was loaded from; its stdout is the control socket."""

from __future__ import annotations

import errno
import os
import resource
import select
import sys
import time

from ....guest import evaluate, preload, workload
from ....linux import mounts, namespaces
from ....shared import libc
from ....shared.c_modules import signal, socket
from . import priming, records
from .children import Children

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..messages import ServerOrders, SpawnRequest
    from .children import Only

_CONTROL_FD = 101
_READ_ONLY_VIEW_FD = 100
_SECONDS_TO_EMPTY = 10
_USUAL_DESCRIPTORS = 1024
# Before a blank spare is made. Any sooner, it would take a core from the start that used the last one.
_QUIET_SECONDS = 0.005


def main(only: Only = None) -> int:
    """With `only`, every child is that, in a sandbox's namespaces, whatever the caller asks for."""
    _reset_signals()
    _allow_descriptors()
    obstacle = None  # to namespaces alone: a supervisor keeps its sandbox from the interpreter by other means
    if _guest_could_alter_interpreter():
        try:
            _restart_through_read_only_view()
        except OSError as error:
            obstacle = error
    owner = libc.pidfd_open(os.getppid())
    control = socket.socket(fileno=os.dup2(1, _CONTROL_FD, inheritable=False))
    records.send(control, {})
    orders: ServerOrders = records.receive(control)[0]
    silence = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(silence, fd)
    os.close(silence)
    failure = _preload(orders["preload"]) if orders["preload"] and not only else None
    records.send(control, {"failure": failure})
    if failure:
        return 1
    priming.prime(is_large=bool(orders["preload"]))
    poll = select.epoll()
    children = Children(poll, obstacle, only)
    try:
        _serve(control, owner, poll, children)
    except (EOFError, ConnectionError):
        pass
    finally:
        children.end_all()
        _remove_cgroups(orders["parents"], orders["prefix"])
    return 0


def _preload(names: Sequence[str]) -> str | None:
    os.environ["HOME"] = os.devnull  # or a module would read the caller's settings into every sandbox
    held = priming.hold_arenas()
    failure = preload.import_all(names)
    del held
    evaluate.flush()
    # Modules start threads, which `clone` cannot cope with. A real fork leaves them behind in good order.
    if os.fork():
        os.close(_CONTROL_FD)
        os.wait()
        os._exit(0)
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    return failure


def _reset_signals() -> None:
    """What the caller ignores or blocks is inherited, and would reach our `waitpid` and every workload."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _allow_descriptors() -> None:
    """The caller's limit is inherited too, and may be below `_CONTROL_FD`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _USUAL_DESCRIPTORS)), hard))


def _serve(control: socket.socket, owner: int, poll: select.epoll, children: Children) -> None:
    """Return when the owner has died. Its socket alone would not do: a fork of the owner may hold that."""
    mount_table = os.open("/proc/self/mountinfo", os.O_RDONLY)
    poll.register(mount_table, select.EPOLLPRI)
    poll.register(owner, select.EPOLLIN)
    poll.register(_CONTROL_FD, select.EPOLLIN)
    while True:
        ready = {fd for fd, _ in poll.poll(_QUIET_SECONDS if children.wants_blank else None)}
        if not ready:
            children.replace_blank()
        if owner in ready:
            return
        if mount_table in ready:
            children.drop_spare_with_root()  # its root may no longer be what the host has
        for pidfd in ready - {mount_table, _CONTROL_FD}:
            children.reap(pidfd)
        if _CONTROL_FD in ready:
            _answer(control, children)


def _answer(control: socket.socket, children: Children) -> None:
    request: SpawnRequest
    request, (setup,) = records.receive(control)
    try:
        child = children.spawn(request, setup)
    except OSError as error:
        records.send(control, {"number": request["number"], **records.failure_of(error)})
        return
    finally:
        os.close(setup)
    records.send(
        control, {"number": request["number"], "pid": child.pid, "ending": child.ending}, [child.pidfd]
    )


def _remove_cgroups(parents: Sequence[str], prefix: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_EMPTY
    for parent in parents:
        for name in os.listdir(parent):
            while (
                name.startswith(prefix) and os.path.isdir(f"{parent}/{name}") and time.monotonic() < deadline
            ):
                try:
                    os.rmdir(f"{parent}/{name}")
                except OSError:
                    time.sleep(0.01)


def _guest_could_alter_interpreter() -> bool:
    """A fork's /proc/self/exe leads to the host's own mount, where the file's owner may change its mode."""
    status = os.stat("/proc/self/exe")
    exposed = status.st_uid == os.geteuid() != 0 or (os.geteuid() == 0 and _has_one_id())
    return exposed and not os.statvfs("/proc/self/exe").f_flag & os.ST_RDONLY


def _has_one_id() -> bool:
    with open("/proc/self/uid_map", "rb") as file:
        return file.read().split()[2:] == [b"1"]


def _restart_through_read_only_view() -> None:
    # Only a new namespace may clone mounts. Its process shares our descriptors, and leaves the clone there.
    pid = namespaces.clone(namespaces.CLONE_NEWUSER | namespaces.CLONE_NEWNS | namespaces.CLONE_FILES)
    if pid == 0:
        workload.finish(lambda: os.dup2(mounts.clone_tree("/"), _READ_ONLY_VIEW_FD) and 0)
    if os.waitpid(pid, 0)[1]:
        raise OSError(errno.EPERM, "cannot make a read-only view of the interpreter")
    os.lseek(0, 0, os.SEEK_SET)
    os.execv(f"/proc/self/fd/{_READ_ONLY_VIEW_FD}{os.readlink('/proc/self/exe')}", sys.orig_argv)
