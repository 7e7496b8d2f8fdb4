"""Checking the host, and giving a supervisor its orders."""

from __future__ import annotations

import errno
import functools
import os
import posixpath
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from ...errors import BackendUnavailableError, PolicyError, SandboxError, shortage
from ...host import leftovers, sockets
from ...linux import procfs
from ...linux.cgroups import Cgroup
from ...linux.disk_usage import remove_tree
from ...linux.idmap import IdMap, is_guest_id, is_privileged
from ...linux.meter import TreeMeter
from ...plan import Plan
from ...plan.host import host_userland
from ...plan.storage import io_limits
from ...profiles.seccomp import compile_landlock_filter
from ...shared import landlock, libc, processes
from ...shared.constants import ROOT_CAPABILITIES, SPARE_PROCESSES
from ..base import WATCHDOG, Adapting, Backend, DescriptorStream, Guest, Wall
from ..support.launcher import records
from ..support.launcher.client import ForkServer, fork_server
from ..support.launcher.compartment import Compartment
from ..support.launcher.failures import cause_of, explaining_failures
from ..support.limits import hold_limits
from ..support.override import override
from . import places
from .differences import SCOPES_SIGNALS, SCOPES_SOCKETS, not_covered

if TYPE_CHECKING:
    from ..support.messages import Supervising, SupervisorOrders

# Room for the user's other programs to grow, under a limit that counts all of the user's threads.
_OTHER_TASKS = 4096
# The agent hands code to a new interpreter in a file.
_LEAST_FILE_SIZE = 1024 * 1024


@attrs.frozen
class Landlock(Backend, Adapting):
    """The wall for hosts that forbid user namespaces. It shares the host's kernel, and its paths."""

    name = "landlock"
    keeps_files_on_disk = True
    passes_gpus = True

    @override
    def adapt(self, plan: Plan) -> Plan:
        self.check_host()
        return places.relocated(plan)

    def check_host(self) -> None:
        if not landlock.abi():
            raise BackendUnavailableError(
                "This kernel has no Landlock, or a container's seccomp profile hides it.",
                "It takes Linux 5.14 or later, with `landlock` in the boot parameter lsm=. In a container, "
                "use a current engine, whose default profile allows the landlock_* calls.",
            )
        if procfs.hides_processes():
            raise BackendUnavailableError(
                "/proc is mounted with hidepid, so the sandbox's processes cannot be told from the host's.",
                "Mount it without that option. In a systemd unit, leave out ProtectProc=.",
            )
        if is_privileged():
            _check_root()

    @override
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        with explaining_failures(_explain):
            return _launch(plan, cleanup)


def _check_root() -> None:
    with ExitStack() as cleanup:
        capabilities = procfs.HostProcess(os.getpid(), cleanup).status().capabilities
    if any(not capabilities >> ROOT_CAPABILITIES[name] & 1 for name in ("SETUID", "SETGID", "KILL")):
        raise BackendUnavailableError(
            "Root's code runs under an unprivileged id, and this root may not start and end such processes.",
            "Grant it CAP_SETUID, CAP_SETGID and CAP_KILL, or run as an ordinary user.",
        )
    for path in filter(os.path.exists, host_userland().interpreter):
        if closed := places.closed_to_others(path):
            raise BackendUnavailableError(
                f"Root's code runs under an unprivileged id, which cannot reach this Python: {closed} is "
                "closed to other users.",
                "Use a Python and a virtual environment that everyone can read, such as the system's, or "
                "run as an ordinary user.",
            )


def _launch(plan: Plan, cleanup: ExitStack) -> Guest:
    limits, server = plan.policy.limits, fork_server(plan.shared_preload, None, cleanup)
    ceilings: dict[str, Any] = {
        "memory": limits.memory,
        "processes": limits.processes and limits.processes + SPARE_PROCESSES,
        "cpus": limits.cpus,
    }
    parent, with_io = posixpath.dirname(places.Places.of(plan).top), bool(io_limits(limits))
    _sweep(parent)
    if plan.on_disk:
        from ..support.disk import place

        place.check_room(plan, Path(parent), "Or set TMPDIR to a directory on another disk.")
    cgroup = server.cgroups.create(plan.id, **ceilings, with_io=with_io) if server.cgroups else None
    if cgroup:
        cleanup.callback(cgroup.remove)
    held = {limit: ceilings[limit] for limit in (cgroup.holds if cgroup else ())}
    counts_processes = bool(limits.processes) and "processes" not in held
    orders = _orders(plan, counts_processes=counts_processes)
    ours, theirs = sockets.pair()
    cleanup.enter_context(ours)
    with theirs:
        supervisor, agent = _start_supervisor(server, orders, cgroup, theirs.fileno(), cleanup)
    guest = Guest(
        stream=DescriptorStream(ours.fileno(), ours.fileno()),
        # Without a user namespace, the agent's own limit would count all of the user's processes.
        setup={"processes": None, "supervised": True},
        wall=Wall(
            pid=agent,
            cgroup=held,
            grants=orders["grants"],
            not_covered=not_covered(
                orders["abi"], reaches_host=plan.reaches_host, counts_processes=counts_processes
            ),
        ),
        preloaded=bool(plan.shared_preload),
        mechanisms={"processes": supervisor.mechanism_for_processes(WATCHDOG), "disk": WATCHDOG},
        last_words=supervisor.last_words,
        has_loopback=False,
    )
    meter = TreeMeter(supervisor.root, cleanup, agent=agent, ancestor=supervisor.pid)
    hold_limits(guest, limits, supervisor.cgroups, meter)
    if with_io:
        from ..support.disk import throttle

        throttle.hold(guest, plan, cgroup, os.stat(parent).st_dev, cleanup)
    return guest


@functools.cache
def _sweep(parent: str) -> None:
    """Only after a reboot is it certain that no process of the sandbox can still change its tree."""
    leftovers.sweep(
        parent, "isolate-", is_over=leftovers.is_from_earlier_boot, may_own=is_guest_id, remove=remove_tree
    )


def _start_supervisor(
    server: ForkServer, orders: SupervisorOrders, cgroup: Cgroup | None, stream: int, cleanup: ExitStack
) -> tuple[Compartment, int]:
    """Return the supervisor, and the agent's pid."""
    root = os.open("/", os.O_PATH)
    cleanup.callback(os.close, root)
    stderr, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    cleanup.callback(os.close, stderr)
    with ExitStack() as handed_over:
        handed_over.callback(os.close, theirs)
        entrances = cgroup.open_entrances() if cgroup else []
        for fd in entrances:
            handed_over.callback(os.close, fd)
        deputy = server.spawn(0, cleanup)
        records.send(deputy.setup, orders, [stream, stream, theirs, *entrances])
    answer: Supervising = records.receive_answer(deputy.setup)[0]
    deputy.setup.close()
    return Compartment(answer["supervisor"], root, cgroup, stderr), answer["agent"]


def _orders(plan: Plan, *, counts_processes: bool) -> SupervisorOrders:
    limits, abi, where = plan.policy.limits, landlock.abi(), places.Places.of(plan)
    ids = IdMap.choose(with_pool=False)
    grants = places.grants(plan)
    writable = [path for path, grant in grants.items() if grant == "write"]
    live = [path for path in writable if path not in where.own]
    program, calls = compile_landlock_filter(
        open_signals=abi < SCOPES_SIGNALS, open_sockets=abi < SCOPES_SOCKETS, gpus=bool(plan.gpus)
    )
    watched = limits.processes if counts_processes else None
    return {
        "abi": abi,
        "ids": (ids.users.own, ids.groups.own) if is_privileged() else None,
        "top": where.top,
        "entries": places.entries(plan),
        "grants": grants,
        "supervisors_grants": {
            **{"/": "read", "/proc": "use", "/dev": "use"},
            **dict.fromkeys([posixpath.dirname(where.top), *live], "write"),
        },
        "filter": program,
        "calls": dict(calls),
        "writable": [*writable, where.shared_memory],
        "shared_memory": where.shared_memory,
        "etc": plan.etc.path if plan.etc else None,
        "made_up": places.made_up_files(plan, ids.users.own, ids.groups.own),
        "watched": {"disk": limits.disk, "processes": watched, "spare": SPARE_PROCESSES},
        # These two bound what can happen between two looks. Files in an "rw" mount may have any size.
        "most_tasks": watched and _tasks_on_host() + _OTHER_TASKS + watched,
        "largest_file": None if plan.reaches_host else max(limits.disk, _LEAST_FILE_SIZE),
    }


def _tasks_on_host() -> int:
    return int(processes.read("/proc/loadavg").split()[3].partition(b"/")[2])


def _explain(error: OSError) -> SandboxError:
    cause, step = cause_of(error), libc.step_of(error)
    if short := shortage(error, cause):
        return short
    if step == "reach path" and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
        return PolicyError(f"mounts: cannot {cause}. No link is followed in a source.")
    if step == "seccomp listener":
        remedy = "A process can have only one, so run outside the sandbox or runtime that has it."
    elif step == "read memory":
        remedy = "The sandbox's parent has to read its memory. Set kernel.yama.ptrace_scope to 0 or 1."
    else:
        remedy = "It needs /proc, and TMPDIR has to be a directory in which the sandbox's user may write."
    return BackendUnavailableError(f"The landlock backend could not start: {cause}.", remedy)
