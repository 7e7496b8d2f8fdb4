"""SIGKILL for each process that a sandbox depends on. Every victim is one that the scene started."""

import contextlib
import functools
import mmap
import os
import signal
import socket
import struct
import traceback

from isolate import ExecutionError, Sandbox, SandboxError
from isolate.backends import Container
from tests import census, host
from tests.faults.points import Point, naming, spread
from tests.waiting import eventually

from . import life


def _command(pid):
    return host.read_process(pid, "cmdline")


def _named(pids, *names):
    return [pid for pid in pids if host.read_process(pid, "comm").strip() in names]


def _below(pids):
    return [child for pid in pids for child in census.children(pid)]


def _fork_server(sb):
    return [pid for pid in census.helpers() if "launcher.server" in _command(pid)]


def _watchdog(sb):
    return [pid for pid in census.helpers() if "watchdog.server" in _command(pid)]


def _reaper(sb):
    return [pid for pid in census.helpers() if "reaper.py" in _command(pid)]


def _agent(sb):
    """Under gVisor, the process that holds the agent."""
    if sb.backend == "container":
        ours = {pid for pid in host.descendants(id=sb.id) if _command(pid).endswith(f"\0{sb.id}\0")}
        return [pid for pid in ours if census.parent(pid) not in ours]
    first = _below(_fork_server(sb))
    if sb.backend == "gvisor":
        return [pid for pid in _below(first) if _command(pid).startswith("runsc-sandbox\0")]
    return _below(_below(first)) if sb.backend == "landlock" else first


def _runtime(sb):
    parents = list(map(census.parent, _agent(sb)))
    return _named(parents, "conmon", "containerd-shim") if sb.backend == "container" else parents


def _gofer(sb):
    return [pid for pid in _below(_below(_fork_server(sb))) if _command(pid).startswith("runsc-gofer\0")]


def _deputy(sb):
    return _below(_fork_server(sb))


VICTIMS = {
    "fork server": _fork_server,
    "watchdog": _watchdog,
    "agent": _agent,
    "runtime": _runtime,
    "gofer": _gofer,
    "deputy": _deputy,
    "reaper": _reaper,
}


def _kill(pids):
    for pid in pids[:1]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            assert eventually(lambda: not host.is_running(pid))  # noqa: B023
            return True
    return False


def _count_points(backend, moment):
    life.live(Sandbox(backend), moment, Point())  # the first does more
    life.live(Sandbox(backend), moment, point := Point())
    return point.passed


def _survive(sb, moment, point):
    """A typed error or a right result."""
    try:
        life.live(sb, moment, point)
    except ExecutionError as error:
        assert error.result.reason == "signal", error  # noqa: PT017
    except SandboxError:
        pass
    sb.close()
    life.assert_no_file_is_half_written()


def kill_helper(backend, victim, moment, rounds):
    count, struck = _count_points(backend, moment), 0
    descriptors = census.descriptors()
    # The first point makes sure of one hit: late in a close, there is nobody left to kill.
    for number in [1, *spread(count, rounds)]:
        with naming(number):
            sb = Sandbox(backend)
            _survive(sb, moment, point := Point(number, lambda: _kill(VICTIMS[victim](sb))))  # noqa: B023
            struck += point.struck
            census.assert_nothing_remains(backend, sb.id, descriptors)
    assert struck
    life.assert_another_works(backend)


def _in_a_fork(work):
    """Return its wait status."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kill_owner(backend, moment, rounds):
    def count():
        life.live(Sandbox(backend), moment, point := Point())
        shared.write(point.passed.to_bytes(4))

    life.live(Sandbox(backend), moment, Point())
    shared, statuses, ours = mmap.mmap(-1, 4), [], census.helpers()
    assert _in_a_fork(count) == 0
    for number in spread(int.from_bytes(shared), rounds):
        with naming(number):
            sb, point = Sandbox(backend), Point(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
            statuses.append(_in_a_fork(functools.partial(life.live, sb, moment, point)))
            assert eventually(lambda: census.helpers() <= ours), "the owner's helpers live on"
            census.assert_nothing_remains(backend, sb.id)
            life.assert_no_file_is_half_written(may_have_draft=True)
    assert {signal.SIGKILL} <= set(statuses) <= {signal.SIGKILL, 0}, statuses


def kill_engine(backend, kind, moment, rounds):
    """Each round has an engine of its own."""
    from tests.support import engines

    def listener(path):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(path))
            pid = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        assert pid in host.descendants()
        return pid

    for number in spread(_count_points(backend, moment), rounds):
        with naming(number), engines.running(kind) as engine:
            os.environ.update(engine.home.env)  # so that Podman's program sees the service's containers
            life.assert_another_works(own := Container(engine=engine.url))
            sb, point = Sandbox(own), Point(number, functools.partial(_kill, [listener(engine.socket)]))
            _survive(sb, moment, point)
            assert eventually(lambda: not _agent(sb)), "the container runs on"  # noqa: B023
            engine.restart()
            life.assert_another_works(own)
            assert eventually(lambda: not census.containers(own)), "the container is kept"
        with naming(number):
            census.assert_nothing_remains(backend, sb.id)
