"""One launch: ids, a cgroup, mounts and orders for a child of the fork server."""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import attrs

from ....errors import BackendUnavailableError, UnsupportedError, printable
from ....linux import idmap, mounts, namespaces
from ....linux.cgroups import Cgroup
from ....linux.idmap import IdMap
from ....linux.procfs import NAMESPACES
from ....plan.layout import Bind, Layout
from ...base import Wall, WallWithInheritedFilter
from . import installation, mount_owners, records
from .client import Child, ForkServer, fork_server
from .orders import disk_step, mount_step, root_orders

if TYPE_CHECKING:
    from ..messages import ChildOrders, DevptsMount, JoinOrders, ProcMount


@attrs.frozen(kw_only=True)
class LaunchSpec:
    """What to launch.

    Attributes:
        owner_inside: What the guest user's host id is called in the new namespace, as for `IdMap.apply`.
        id: The id that the process runs under there.
        owners: The ids for the layout's entries, if they differ.
        image: A host tree to lay beneath the layout's entries at its path. If it is writable, so is the root.
        image_ids: For an image that keeps its owners: the ids that its files have on the host.
        preload: Modules that the process is to start with, imported once in a fork server of their own.
        disk: In place of the tmpfs, a host directory, or the descriptor of a detached mount.
        limits_io: Whether its cgroup has to be able to limit I/O.
        argv: A runtime to execute. Without one, the process becomes the agent.
        keeps_root: Whether `argv` starts as the host's root: a jailer does, and gives that up itself.
        environment: The variables for `argv`.
        is_runsc: Whether the installed launcher is to leave `argv` its capabilities.
        is_reusable: Whether a root like this one may be built ahead, for a later launch. It has no grants.
    """

    name: str
    layout: Layout
    kernel_mounts: Sequence[ProcMount | DevptsMount]
    storage_size: int
    ids: IdMap
    owner_inside: int | tuple[int, int]
    id: int
    owners: Mapping[str, tuple[int, int]] | None = None
    image: Bind | None = None
    image_ids: IdMap | None = None
    preload: tuple[str, ...] = ()
    disk: str | int | None = None
    limits_io: bool = False
    argv: Sequence[str] = ()
    keeps_root: bool = False
    environment: Mapping[str, str] = attrs.field(factory=dict)
    is_runsc: bool = False
    is_reusable: bool = False
    memory: int | None
    processes: int | None
    cpus: float | None


# Each sandbox has a cgroup and ids of its own, whichever root it is given.
_OF_THE_ROOT = sorted(attrs.fields_dict(LaunchSpec).keys() - {"name", "ids", "memory", "processes", "cpus"})


@attrs.frozen
class Compartment:
    """A launched process. `root` is a descriptor of its root directory.

    `prepare_next` has a spare build the same root, if that is in demand.
    """

    pid: int
    root: int
    cgroup: Cgroup | None
    _stderr: int
    prepare_next: Callable[[], None] = lambda: None

    @property
    def cgroups(self) -> dict[str, Cgroup]:
        """The group, by each limit that it holds."""
        return dict.fromkeys(self.cgroup.holds, self.cgroup) if self.cgroup else {}

    def mechanism_for_processes(self, otherwise: str) -> str:
        return self.cgroups["processes"].mechanism if "processes" in self.cgroups else otherwise

    def wall(self, launch_spec: LaunchSpec, **more: Any) -> Wall:
        held = {limit: getattr(launch_spec, limit) for limit in self.cgroups}
        own = tuple(kind for kind in NAMESPACES if kind != "user" or not launch_spec.keeps_root)
        make = WallWithInheritedFilter if launch_spec.is_runsc else Wall
        return make(pid=self.pid, namespaces=own, cgroup=held, **more)

    def last_words(self) -> str:
        try:
            return printable(os.read(self._stderr, 65536).decode(errors="replace").strip()[-2000:])
        except BlockingIOError:
            return ""


def launch(launch_spec: LaunchSpec, stdin: int, stdout: int, cleanup: ExitStack) -> Compartment:
    if os.uname().machine not in namespaces.ARCHITECTURES:
        raise BackendUnavailableError(
            f"{os.uname().machine} is not supported.", "Use an x86-64 or arm64 host."
        )
    with ExitStack() as handed_over:
        return _launch(launch_spec, _Descriptors([stdin, stdout], handed_over), cleanup)


@attrs.frozen
class _Descriptors:
    """Those that go to a child. Our copies of the ones that are handed over close with `cleanup`."""

    fds: list[int]
    cleanup: ExitStack

    def hand_over(self, fd: int) -> int:
        """Return its index."""
        self.cleanup.callback(os.close, fd)
        self.fds.append(fd)
        return len(self.fds) - 1


def _launch(launch_spec: LaunchSpec, given: _Descriptors, cleanup: ExitStack) -> Compartment:
    installed = installation.find()
    server = fork_server(launch_spec.preload, installed, cleanup)
    # The pipe is never drained, which bounds what a runtime can log.
    stderr, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    cleanup.callback(os.close, stderr)
    given.hand_over(theirs)
    cgroup = None
    if server.cgroups:
        cgroup = server.cgroups.create(
            launch_spec.name,
            memory=launch_spec.memory,
            processes=launch_spec.processes,
            cpus=launch_spec.cpus,
            with_io=launch_spec.limits_io,
        )
    if cgroup:
        cleanup.callback(cgroup.remove)
    join_orders: JoinOrders = {
        "cgroup_entrances": [given.hand_over(fd) for fd in cgroup.open_entrances()] if cgroup else []
    }
    key = _key_of_root(launch_spec) if launch_spec.is_reusable and not installed else None
    is_repeated, ticket = server.spare.claim(key)
    started = _start_spare(server, ticket, join_orders, given, cleanup) if ticket else None
    if not started:
        orders = _orders(launch_spec, server, given)
        orders["cgroup_entrances"] = join_orders["cgroup_entrances"]
        send = records.send if installed else records.send_orders
        start = functools.partial(
            _start_child, server, launch_spec, lambda setup: send(setup, orders, given.fds), cleanup
        )
        started = start(may_fail=True) or start(may_fail=False)
        assert started

    def prepare_next() -> None:
        if is_repeated:
            _build_root_ahead(server, launch_spec, key)

    return Compartment(*started, cgroup, stderr, prepare_next)


def _start_child(
    server: ForkServer,
    launch_spec: LaunchSpec,
    give_orders: Callable[[socket.socket], None],
    cleanup: ExitStack,
    *,
    may_fail: bool,
) -> tuple[int, int] | None:
    """Its pid and root. With `may_fail`, None if it never read its orders, as a spare that was dying."""
    flags = namespaces.SANDBOX & ~namespaces.CLONE_NEWUSER if launch_spec.keeps_root else namespaces.SANDBOX
    child, has_ids = server.spawn(flags, cleanup), False
    try:
        if not launch_spec.keeps_root:
            launch_spec.ids.apply(child.pid, launch_spec.owner_inside)
        has_ids = True
        give_orders(child.setup)
        return child.pid, _await_root(child, cleanup)
    except (OSError, UnsupportedError) as error:
        # A peer that leaves data unread resets the connection. One that dies later gives an `EOFError`.
        if not may_fail or (has_ids and not isinstance(error, ConnectionError)):
            raise
    child.kill()
    return None


def _await_root(child: Child, cleanup: ExitStack) -> int:
    (root,) = records.receive_answer(child.setup)[1]
    cleanup.callback(os.close, root)
    child.setup.close()
    return root


def _key_of_root(launch_spec: LaunchSpec) -> object:
    """Equal for two launches whose roots would be the same. A source that is replaced makes it another."""
    mounts = (launch_spec.image, *launch_spec.layout.mounts)
    try:
        sources = [os.lstat(mount.source) for mount in mounts if isinstance(mount, Bind)]
    except OSError:
        return None  # the launch itself will say what is missing
    versions = [(source.st_dev, source.st_ino, source.st_ctime_ns) for source in sources]
    return [getattr(launch_spec, name) for name in _OF_THE_ROOT], versions, os.geteuid(), os.getegid()


def _start_spare(
    server: ForkServer, ticket: int, join_orders: JoinOrders, given: _Descriptors, cleanup: ExitStack
) -> tuple[int, int] | None:
    """Its pid and root. None if it has gone or failed: a launch without it then tells of any cause."""
    with ExitStack() as attempt:
        try:
            child = server.take_spare(ticket, attempt)
            records.send(child.setup, join_orders, given.fds)
            root = _await_root(child, attempt)
        # Before Linux 5.16, cgroup v2 may refuse a process that has taken the sandbox's id already.
        except (EOFError, ConnectionError, ProcessLookupError, PermissionError):
            return None
        cleanup.push(attempt.pop_all())
    return child.pid, root


def _build_root_ahead(server: ForkServer, launch_spec: LaunchSpec, key: object) -> None:
    """Have the next root built meanwhile. If that fails, the launch that would have used it finds out why."""
    with suppress(OSError, EOFError, UnsupportedError), ExitStack() as cleanup:
        launch_spec = attrs.evolve(launch_spec, ids=IdMap.choose(with_pool=False))
        # First, since root opens the sources here, and only a spare that exists is dropped at a new mount.
        child = server.spawn_ahead(cleanup)
        given = _Descriptors([], cleanup)
        orders = _orders(launch_spec, server, given)
        orders["ahead"] = True
        launch_spec.ids.apply(child.pid, launch_spec.owner_inside)
        records.send_orders(child.setup, orders, given.fds)
        server.spare.note(key, child.number)


def _orders(launch_spec: LaunchSpec, server: ForkServer, given: _Descriptors) -> ChildOrders:
    """For the root. They have nothing of the sandbox's name, stdio or cgroup."""
    steps, fds, hand_over = [], given.fds, given.hand_over
    is_privileged = idmap.is_privileged()
    image = [attrs.evolve(launch_spec.image, writable=False)] if launch_spec.image else []
    for mount in (*image, *launch_spec.layout.mounts):
        steps.append(step := mount_step(mount))
        if isinstance(mount, Bind) and step["kind"] == "host" and is_privileged:
            # Only here can root still reach every source, and map its owner.
            step["fd"] = hand_over(
                mounts.clone_tree(mount.source, writable=mount.writable, device=mount.device)
            )
            if mount.as_sandbox:
                mount_owners.show_as_sandbox(fds[-1], mount, launch_spec.ids, server)
            elif mount in image and launch_spec.image_ids:
                mount_owners.show_with_owners(fds[-1], launch_spec.image_ids, launch_spec.ids, server)
    orders: ChildOrders = {
        "ahead": False,
        "cgroup_entrances": [],
        "id": launch_spec.id,
        "may_set_groups": launch_spec.ids.may_set_groups,
        **root_orders(launch_spec.layout, launch_spec.storage_size, launch_spec.owners),
        "mounts": [*steps[: len(image)], *launch_spec.kernel_mounts, *steps[len(image) :]],
        "first_is_image": bool(image),
        "writable_root": bool(launch_spec.image and launch_spec.image.writable),
        "as_built": launch_spec.image_ids is not None,
        "argv": list(launch_spec.argv),
        "environment": dict(launch_spec.environment),
        "is_runsc": launch_spec.is_runsc,
        "parent_uid": launch_spec.ids.users.own + 1 if launch_spec.keeps_root else None,
    }
    if (disk := launch_spec.disk) is not None:
        orders["disk"] = disk_step(str(disk))
        orders["is_volatile"] = not launch_spec.limits_io
        if isinstance(disk, int):
            orders["disk"]["fd"] = hand_over(os.dup(disk))
        elif is_privileged:
            orders["disk"]["fd"] = hand_over(mounts.clone_tree(disk, writable=True))
    return orders
