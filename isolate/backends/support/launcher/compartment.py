"""One launch: ids, a cgroup, mounts and orders for a child of the fork server."""

from __future__ import annotations

import errno
import functools
import os
import socket
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import attrs

from ....errors import (
    BackendUnavailableError,
    SandboxError,
    UnsupportedError,
    printable,
    shortage,
)
from ....linux import idmap, mounts, namespaces
from ....linux.cgroups import Cgroup
from ....linux.idmap import Extent, IdMap
from ....linux.procfs import NAMESPACES, HostProcess
from ....plan.layout import Bind, Layout
from ....shared import libc
from ...base import Wall, WallWithInheritedFilter
from . import installation, records
from .client import Child, ForkServer, NamespacesForbidden, fork_server, no_namespaces
from .orders import disk_step, mount_step, root_orders, unreachable_mount

if TYPE_CHECKING:
    from ..messages import ChildOrders, DevptsMount, Joining, ProcMount

# A seccomp profile or a security module, user.max_user_namespaces, and a kernel built without them.
_FORBIDDEN = (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.EINVAL, errno.ENOSYS)
_CAP_SYS_ADMIN = 21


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


@contextmanager
def explaining_failures(explain: Callable[[OSError], SandboxError] | None = None) -> Iterator[None]:
    """Around the whole of a backend's launch: turn what the host refused into a cause and a remedy."""
    try:
        yield
    except (EOFError, ConnectionError, TimeoutError) as error:
        raise BackendUnavailableError(
            f"The sandbox's first process or its fork server died or hung while starting ({error!r}).",
            "Check that the host has memory to spare and that limits.memory is not tiny, then try again.",
        ) from None
    except OSError as error:
        raise (explain or _explain)(error) from None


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
    joining: Joining = {
        "cgroup_entrances": [given.hand_over(fd) for fd in cgroup.open_entrances()] if cgroup else []
    }
    key = _key_of_root(launch_spec) if launch_spec.is_reusable and not installed else None
    is_repeated, ticket = server.spare.claim(key)
    started = _start_spare(server, ticket, joining, given, cleanup) if ticket else None
    if not started:
        orders = _orders(launch_spec, server, given)
        orders["cgroup_entrances"] = joining["cgroup_entrances"]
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
    server: ForkServer, ticket: int, joining: Joining, given: _Descriptors, cleanup: ExitStack
) -> tuple[int, int] | None:
    """Its pid and root. None if it has gone or failed: a launch without it then tells of any cause."""
    with ExitStack() as attempt:
        try:
            child = server.take_spare(ticket, attempt)
            records.send(child.setup, joining, given.fds)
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
                _show_as_sandbox(fds[-1], mount, launch_spec.ids, server)
            elif mount in image and launch_spec.image_ids:
                _show_with_owners(fds[-1], launch_spec.image_ids, launch_spec.ids, server)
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


def _show_as_sandbox(tree: int, mount: Bind, ids: IdMap, server: ForkServer) -> None:
    """A root caller's guest has an id of its own on the host, so the source's owner is mapped to that."""
    status = os.fstat(tree)
    users, groups = (
        [(owner, side.own, 1), (side.pool_start, side.pool_start, side.pool_size)][: 1 + ids.has_pool]
        for owner, side in ((status.st_uid, ids.users), (status.st_gid, ids.groups))
    )
    with _user_namespace(users, groups, server) as namespace:
        try:
            mounts.map_owners(tree, namespace)
        except OSError as error:
            if mount.writable or not status.st_mode & stat.S_IROTH:
                raise UnsupportedError(
                    f"mounts: the file system of {mount.source} cannot show root's files as the guest user's "
                    f"({error.strerror}). Use mode='copy', or run as an ordinary user."
                ) from None


def _show_with_owners(tree: int, cached: IdMap, ids: IdMap, server: ForkServer) -> None:
    """Each of a root caller's guests has other ids on the host than the cache has."""
    if cached == ids:
        return
    users, groups = (
        [(theirs.own, ours.own, 1), (theirs.pool_start, ours.pool_start, ours.pool_size)]
        for theirs, ours in ((cached.users, ids.users), (cached.groups, ids.groups))
    )
    with _user_namespace(users, groups, server) as namespace:
        try:
            mounts.map_owners(tree, namespace)
        except OSError as error:
            raise UnsupportedError(
                f"as_built: the cache's file system cannot map owners ({error.strerror}). Move ISOLATE_CACHE "
                "to ext4, XFS or Btrfs, or run as an ordinary user."
            ) from None


@contextmanager
def _user_namespace(users: list[Extent], groups: list[Extent], server: ForkServer) -> Iterator[int]:
    with ExitStack() as cleanup:
        holder = server.spawn(namespaces.CLONE_NEWUSER, cleanup)
        idmap.write_maps(holder.pid, users, groups)
        namespace = os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
        cleanup.callback(os.close, namespace)
        yield namespace


def cause_of(error: OSError) -> str:
    return printable(records.failure_of(error)["message"])


def _explain(error: OSError) -> SandboxError:
    cause, step = cause_of(error), libc.step_of(error)
    # The kernel also says ENOSPC when it is out of namespaces, but our own calls name what they were doing.
    if error.errno in (errno.ENOSPC, errno.EDQUOT) and cause.startswith(os.strerror(error.errno)):
        return BackendUnavailableError(
            f"There is no room for the sandbox's first files: {cause}.",
            "If limits.disk is very small, raise it. Otherwise free some space in the cache, or set "
            "ISOLATE_CACHE to a directory on another disk.",
        )
    if step == "mount overlay":
        return UnsupportedError(
            f"image: cannot {cause}. It takes the overlay file system, and an image on a file system that "
            "can lie beneath one. Load the module `overlay`, or move ISOLATE_CACHE to a local disk."
        )
    if step == "reach path" and error.errno != errno.EMFILE:
        return unreachable_mount(cause)
    if error.errno == errno.EPERM and idmap.is_privileged() and not _has_sys_admin():
        return NamespacesForbidden(
            f"This root lacks CAP_SYS_ADMIN, without which it cannot set up the sandbox's mounts and user "
            f"namespace: {cause}.",
            "Grant it, or run as an ordinary user, who needs no capability on a host that allows user "
            "namespaces (Docker's default profile does not). backend='landlock' needs neither.",
        )
    return shortage(error, cause) or no_namespaces(cause, forbidden=error.errno in _FORBIDDEN)


def _has_sys_admin() -> bool:
    with ExitStack() as cleanup:
        return bool(HostProcess(os.getpid(), cleanup).status().capabilities >> _CAP_SYS_ADMIN & 1)
