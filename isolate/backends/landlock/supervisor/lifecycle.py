"""The supervisor's main thread: a sandbox's beginning and its end.

The supervisor's parent is its deputy, which only waits. Whichever of the two is killed, the other clears up.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import resource
import sys
import time

from ....guest import agent, confine, storage, workload
from ....linux import disk_usage, mounts
from ....linux.process_tree import ProcessTree
from ....shared import landlock, libc
from ....shared.c_modules import signal, socket
from ...support.launcher import records
from . import notify, quotas
from .syscalls import SyscallHandler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ...support.messages import SupervisorOrders


def main(setup_fd: int) -> int:
    setup = socket.socket(fileno=fcntl.fcntl(setup_fd, fcntl.F_DUPFD_CLOEXEC, 3))
    libc.close_all_but(0, 1, 2, setup.fileno())
    server = os.getppid()
    orders: SupervisorOrders
    orders, fds = records.receive(setup)
    # Until here a signal ends us, and there is nothing to clean up.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    os.dup2(fds[2], 2)
    try:
        # It lies in the caller's cache, which the id of a root caller's code cannot enter.
        etc = mounts.open_path(orders["etc"]) if orders["etc"] else None
        _step_down(orders)
        if not _take_charge(server):
            return 0
        deputy = os.getpid()
        if supervisor := os.fork():
            setup.close()
            _stand_by(supervisor, orders["top"])
        elif _take_charge(deputy):
            os.mkdir(orders["top"], 0o700)
            try:
                _keep(orders, fds, setup, etc)
            finally:
                disk_usage.remove_tree(orders["top"])
    except OSError as error:
        if setup.fileno() < 0:
            raise
        records.send(setup, records.failure_of(error))
    return 0


def _take_charge(parent: int) -> bool:
    """Return whether `parent` is still there. It comes after the change of ids, which would undo it."""
    os.setsid()
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGTERM)
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    return os.getppid() == parent


def _stand_by(supervisor: int, top: str) -> None:
    libc.close_all_but(0, 1, 2)
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    _wait_for_end(supervisor)
    os.kill(supervisor, signal.SIGTERM)
    if os.waitpid(supervisor, 0)[1]:
        _end_all(_own_family())
        if os.path.isdir(top):
            disk_usage.remove_tree(top)


def _own_family() -> ProcessTree:
    return ProcessTree(os.open("/proc", os.O_RDONLY | os.O_DIRECTORY), os.getpid())


def _step_down(orders: SupervisorOrders) -> None:
    libc.prctl(libc.PR_SET_NAME, b"isolate-supervisor")
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError(0, "/proc belongs to another PID namespace")
    if orders["ids"]:
        uid, gid = orders["ids"]
        libc.call("setgroups", 0, None, doing="give up root")
        libc.call("setresgid", gid, gid, gid, doing="give up root")
        libc.call("setresuid", uid, uid, uid, doing="give up root")
    confine.keep_only_capabilities(0)
    libc.prctl(libc.PR_SET_DUMPABLE, 1)  # for the agent to inherit, until its memory has been opened
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    _restrict(orders["supervisors_grants"], orders["abi"])


def _restrict(grants: dict[str, str], abi: int) -> None:
    landlock.restrict(grants, abi, reach=mounts.open_path)


def _keep(orders: SupervisorOrders, fds: list[int], setup: socket.socket, etc: int | None) -> None:
    """Start the agent, and return when nothing of the sandbox runs any more."""
    storage.create(orders["top"], orders["entries"], None)
    family = _own_family()
    ours, theirs = socket.socketpair()
    handler = None
    pid = os.fork()
    if pid == 0:
        workload.finish(lambda: _become_agent(orders, fds, theirs))
    try:
        theirs.close()
        for fd in fds:
            os.close(fd)
        listener = records.receive_answer(ours)[1]
        handler = SyscallHandler(notify.Listener(listener[0], pid), family, orders, etc)
        libc.prctl(libc.PR_SET_DUMPABLE, 0)
        _start_thread(handler.serve)
        _start_thread(lambda: quotas.watch(family, orders["top"], **orders["watched"]))
        records.send(setup, {"supervisor": os.getpid(), "agent": pid})
        setup.close()
        _wait_for_end(pid)
    finally:
        if handler:
            handler.stop()
        _end_all(family)


def _become_agent(orders: SupervisorOrders, fds: list[int], supervisor: socket.socket) -> int:
    try:
        os.setsid()
        for target in (0, 1):
            os.dup2(fds[target], target)
        for cgroup_entrance in fds[3:]:
            os.write(cgroup_entrance, b"0")
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        if orders["most_tasks"]:
            workload.limit_processes(orders["most_tasks"])
        if orders["largest_file"]:
            workload.lower_limit(resource.RLIMIT_FSIZE, orders["largest_file"])
        _restrict(orders["grants"], orders["abi"])
        listener = notify.install(orders["filter"])
    except OSError as error:
        records.send(supervisor, records.failure_of(error))
        return 1
    records.send(supervisor, {}, [listener])
    libc.close_all_but(0, 1, 2)
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None  # a preloaded module may have settled on /tmp
    return agent.main()


def _start_thread(work: Callable[[], None]) -> None:
    """When `work` ends, for whatever reason, so does the sandbox."""

    def run() -> None:
        try:
            work()
        except BaseException as error:
            workload.complain(f"the supervisor failed: {error!r}")
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    _thread.start_new_thread(run, ())


def _wait_for_end(child_pid: int) -> None:
    while signal.sigwait({signal.SIGCHLD, signal.SIGTERM}) == signal.SIGCHLD:
        if os.waitid(os.P_PID, child_pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return


def _end_all(family: ProcessTree) -> None:
    """Kill our children's process groups, until we have no child.

    A group is killed in one step, which no fork outruns, and none can be left any more. A child that we have
    not reaped keeps its number and its group's from being used again, so no stranger is ever hit.
    """
    own = os.getpid()
    while True:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        children = [process for process in family.table().values() if process.parent == own]
        for process in children:
            os.kill(process.pid, signal.SIGKILL)
            group = os.getpgid(process.pid)
            if group != own:
                os.killpg(group, signal.SIGKILL)
        for process in children:
            os.waitpid(process.pid, 0)
        if not children:
            time.sleep(0.001)
