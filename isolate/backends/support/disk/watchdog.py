"""A watchdog holds one sandbox's directory to limits.disk, and removes it once the sandbox has gone.

It joins the sandbox's user namespace, and none of its others. There it may read and remove the files of every
id in the sandbox, while the sandbox cannot see it. It outlasts a caller that is killed.

Watchdogs are forks of one process, whose stdin holds its bundle, and whose stdout is the control socket.
"""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress

from ....linux import disk_usage
from ....shared import libc
from ....shared.c_modules import signal, socket
from ..launcher import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..messages import WatchDirectory

_GLANCE = 0.05
# A large tree is walked less often. These are seconds of pause for each second of walking: while the host's
# disk has grown by enough that the limit may be passed, and otherwise.
_PAUSE_IN_DOUBT, _PAUSE_AT_EASE = 2, 50
_LEAST_PAUSE_AT_EASE = 1.0


def main() -> int:
    libc.prctl(libc.PR_SET_NAME, b"isolate-disk")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    while True:
        try:
            orders, fds = records.receive(control)
        except (EOFError, ConnectionError):
            return 0
        with suppress(OSError):  # the caller sees the line close
            if os.fork() == 0:
                try:
                    control.close()
                    _watch_and_remove(orders, *fds)
                finally:
                    with suppress(OSError):  # a fork of the caller may hold a copy of our end
                        socket.socket(fileno=fds[0]).shutdown(socket.SHUT_RDWR)
                    os._exit(0)
        for fd in fds:
            os.close(fd)


def _watch_and_remove(
    orders: WatchDirectory, line: int, lock: int, sandbox: int, proc: int, namespace: int
) -> None:
    """`line` closes when we are done. Before that, it carries why we ended the sandbox, if we did."""
    ended = select.poll()
    ended.register(sandbox, select.POLLIN)
    try:
        if not orders["is_privileged"]:
            libc.call("setns", namespace, libc.CLONE_NEWUSER, doing="join its user namespace")
        verdict = _watch(orders, f"/proc/self/fd/{proc}", ended)
    except Exception as error:
        verdict = f"its files could no longer be measured ({error})"
    if verdict and not ended.poll(0):
        with suppress(OSError):
            os.write(line, verdict.encode(errors="replace"))
        with suppress(ProcessLookupError):
            libc.pidfd_send_signal(sandbox, signal.SIGKILL)
    ended.poll()  # a PID namespace's first process goes last
    disk_usage.remove_tree(orders["path"])


def _watch(orders: WatchDirectory, proc: str, ended: select.poll) -> str:
    """Return when the sandbox has gone, or with the reason why it has to."""
    top, most = orders["path"], orders["limit"] + orders["leeway"]
    # No more than this can be in use, unless something else has freed room on the same disk meanwhile.
    bound = orders["leeway"]
    free, walked, took = orders["free"], time.monotonic(), 0.0
    while not ended.poll(_GLANCE * 1000):
        host = os.statvfs(top)
        before, free = free, host.f_bfree * host.f_frsize
        bound += max(0, before - free)
        pause = took * _PAUSE_IN_DOUBT if bound > most else max(took * _PAUSE_AT_EASE, _LEAST_PAUSE_AT_EASE)
        if time.monotonic() < walked + pause:
            continue
        began = time.process_time()
        unnamed = disk_usage.unnamed_files(proc, [n for n in os.listdir(proc) if n.isdigit()], top)
        bound = disk_usage.usage(most, unnamed, disk_usage.files(top, reads_all=True))
        if bound > most:
            return f"it passed limits.disk ({orders['limit'] / 2**20:g} MiB)"
        walked, took = time.monotonic(), time.process_time() - began
    return ""
