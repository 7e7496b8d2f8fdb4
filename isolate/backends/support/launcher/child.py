"""A clone of the fork server: builds its root, and becomes the agent or a runtime."""

from __future__ import annotations

import fcntl
import os

from ....guest import agent, storage
from ....linux import mounts, namespaces
from ....shared import libc
from ....shared.c_modules import signal, socket
from . import records, runsc_waits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..messages import ChildOrders, HostMount, JoinOrders, RootOrders

# Any directory will do: it is covered only in this namespace, and after the sources have been opened.
_STORAGE = "/tmp"
_STAGE = f"{_STORAGE}/root"
_BARE_STAGE = f"{_STORAGE}/bare"
_SAFE = mounts.MS_NOSUID | mounts.MS_NODEV
# Among the sources, the index of the disk.
_DISK = -1

SPARE_NAME, USUAL_NAME = b"isolate-spare", b"python"


def _agent_or_runtime(orders: ChildOrders) -> Callable[[], int]:
    argv = orders["argv"]
    return (lambda: os.execve(argv[0], argv, orders["environment"])) if argv else agent.main


def main(
    setup_fd: int,
    receive: Callable[[socket.socket], tuple[ChildOrders, list[int]]] = records.receive_orders,
    choose: Callable[[ChildOrders], Callable[[], int]] = _agent_or_runtime,
) -> int:
    setup = socket.socket(fileno=fcntl.fcntl(setup_fd, fcntl.F_DUPFD_CLOEXEC, 3))
    libc.close_all_but(0, 1, 2, setup.fileno())
    try:
        orders, fds = receive(setup)
    except EOFError:
        return 0  # only the namespace was wanted
    return _start(setup, orders, lambda: choose(orders), lambda: _prepare(orders, fds))


def stand_by(line_fd: int) -> int:
    """A spare. Given orders `ahead`, it builds their root, and waits again for a sandbox to take it."""
    line = socket.socket(fileno=line_fd)
    libc.close_all_but(0, 1, 2, line_fd)
    try:
        setup = socket.socket(fileno=records.receive(line)[1][0])
        orders, fds = records.receive_orders(setup)
        if not orders.get("ahead"):
            line.close()
            libc.prctl(libc.PR_SET_NAME, USUAL_NAME)
            return _start(
                setup, orders, lambda: _agent_or_runtime(orders), lambda: _prepare(orders, fds, True)
            )
        setup.close()
        _enter_root(orders, fds, needs_namespace=True)
        setup = socket.socket(fileno=records.receive(line)[1][0])
        line.close()
        libc.prctl(libc.PR_SET_NAME, USUAL_NAME)
        join_orders, fds = records.receive(setup)
    except EOFError:
        return 0
    return _start(setup, orders, lambda: agent.main, lambda: _join_sandbox(join_orders, fds))


def _start(
    setup: socket.socket,
    orders: ChildOrders,
    choose: Callable[[], Callable[[], int]],
    prepare: Callable[[], None],
) -> int:
    try:
        become = choose()
        prepare()
        # Before the answer, since the caller then counts the filters that a runtime inherits.
        inherited = runsc_waits.avoid(orders["argv"]) if orders["is_runsc"] else []
        root = os.open("/", os.O_PATH)
    except OSError as error:
        records.send(setup, records.failure_of(error))
        return 1
    records.send(setup, {}, [root])
    setup.close()
    libc.close_all_but(0, 1, 2, *inherited)
    if orders["parent_uid"] and os.fork():
        return _outlast_runtime(orders["parent_uid"])
    return become()


def _outlast_runtime(id: int) -> int:
    """A runtime that changes its id would no longer die with the server. It still dies with its PID 1."""
    _take_id(id, may_set_groups=True)
    libc.close_all_but()
    os.wait()
    return 0


def _prepare(orders: ChildOrders, fds: list[int], needs_namespace: bool = False) -> None:
    _join_sandbox(orders, fds)
    _enter_root(orders, fds, needs_namespace)


def _join_sandbox(orders: JoinOrders, fds: list[int]) -> None:
    for target in (0, 1, 2):
        os.dup2(fds[target], target)
    for index in orders["cgroup_entrances"]:
        os.write(fds[index], b"0")
    libc.call("unshare", namespaces.CLONE_NEWCGROUP)
    os.setsid()


def _enter_root(orders: ChildOrders, fds: list[int], needs_namespace: bool) -> None:
    if needs_namespace:
        libc.call("unshare", namespaces.CLONE_NEWNS, doing="create namespaces")
    libc.mount("", "/", flags=mounts.MS_REC | mounts.MS_PRIVATE)
    trees = open_sources(orders, fds)
    _take_id(orders["id"], orders["may_set_groups"])
    # A jailer makes its own device nodes.
    set_up_namespaces(orders, trees, loopback=not orders["argv"], devices=bool(orders["parent_uid"]))


def set_up_namespaces(
    orders: RootOrders,
    trees: dict[int, int],
    *,
    loopback: bool = True,
    devices: bool = False,
    owns_kernel: bool = False,
) -> None:
    """The root, the hostname and the loopback. `trees` has the source of each host mount, by its index."""
    try:
        _build_root(orders, trees, devices, owns_kernel)
    except OSError as error:
        failure = records.failure_of(error)
        failure["message"] = failure["message"].replace(_STAGE + "/", "/", 1)
        raise records.error_of(failure) from None
    namespaces.set_names(orders["hostname"])
    if loopback:
        namespaces.bring_up_loopback()


def sources(orders: RootOrders) -> dict[int, HostMount]:
    found = {index: step for index, step in enumerate(orders["mounts"]) if step["kind"] == "host"}
    return {**found, _DISK: orders["disk"]} if "disk" in orders else found


def open_sources(orders: RootOrders, fds: list[int]) -> dict[int, int]:
    return {
        index: fds[step["fd"]] if "fd" in step else _open_source(step)
        for index, step in sources(orders).items()
    }


def _open_source(step: HostMount) -> int:
    return mounts.clone_tree(step["source"], writable=step["writable"], device=step["device"])


def _take_id(id: int, may_set_groups: bool) -> None:
    if may_set_groups:
        os.setgroups([])
    os.setresgid(id, id, id)
    os.setresuid(id, id, id)
    # A change of id clears this, so it comes after. The server has one thread, which makes it reliable.
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    # So does this, without which the caller cannot read our namespaces. The agent clears it before any code.
    libc.prctl(libc.PR_SET_DUMPABLE, 1)


def _build_root(orders: RootOrders, trees: dict[int, int], devices: bool, owns_kernel: bool) -> None:
    # An image's upper layer has to be on the disk. Otherwise only what can be written is, which is quicker.
    is_all_on_disk = "disk" in orders and orders["first_is_image"]
    if is_all_on_disk:
        mounts.attach(trees[_DISK], os.path.realpath(_STORAGE))
    else:
        flags = mounts.MS_NOSUID if devices else _SAFE
        libc.mount("tmpfs", _STORAGE, "tmpfs", flags, orders["tmpfs_options"])
    os.mkdir(_STAGE)
    os.chmod(_STAGE, 0o755)
    storage.create(_STAGE, orders["entries"], orders["owners"])
    steps = dict(enumerate(orders["mounts"]))
    on_disk = _make_on_disk(orders, trees[_DISK]) if "disk" in orders and not is_all_on_disk else {}
    # Our own directories are taken before any mount can cover them.
    for index, step in steps.items():
        if step["kind"] == "own":
            source = on_disk.get(index, _STAGE + step["path"])
            trees[index] = mounts.clone_tree(source, writable=step["writable"], device=devices)
    # There may be more masks than we can have descriptors, so each is taken in its turn, from a second view.
    if any(step["kind"] == "mask" for step in steps.values()):
        os.mkdir(_BARE_STAGE)
        libc.mount(_STAGE, _BARE_STAGE, flags=libc.MS_BIND)
    if orders["first_is_image"]:
        directory = _STAGE + steps.pop(0)["path"]
        ours = {_STAGE + step["path"] for step in steps.values() if step["kind"] != "layered"}
        _lay_beneath(
            directory,
            trees[0],
            owns_kernel,
            orders.get("is_volatile", False),
            ours if orders.get("as_built") else None,
        )
    for index, step in steps.items():
        if step["kind"] == "layered":
            trees[index] = mounts.clone_tree(_STAGE + step["path"], writable=True)
    libc.mount(_STAGE, _STAGE, flags=libc.MS_BIND | mounts.MS_REC)  # only a mount can become the root
    # A container's /proc is among the last steps, and what goes in it has to follow.
    for index, step in sorted(steps.items(), key=lambda item: item[1]["path"].startswith("/proc/")):
        target = _STAGE + step["path"]
        if step["kind"] == "proc":
            _mount_proc(target, step["hidden"], step["read_only"])
        elif step["kind"] == "devpts":
            libc.mount("devpts", target, "devpts", mounts.MS_NOSUID | mounts.MS_NOEXEC, step["options"])
        elif step["kind"] == "mask":
            mounts.attach(mounts.clone_tree(_BARE_STAGE + step["path"]), target)
        elif step["kind"] == "again":
            mounts.attach(mounts.clone_tree(target, writable=step["writable"]), target)
        else:
            mounts.attach(trees[index], target)
    os.chdir(_STAGE)
    mounts.pivot_to_working_directory()
    if not orders["writable_root"]:
        mounts.make_read_only("/")


def _make_on_disk(orders: RootOrders, disk: int) -> dict[int, str]:
    """Make each writable place anew on the disk. Return where, by the index of its mount."""
    os.mkdir(f"{_STORAGE}/disk")
    mounts.attach(disk, f"{_STORAGE}/disk")
    made = {}
    for index, step in enumerate(orders["mounts"]):
        if step["kind"] == "own" and step["writable"]:
            top, made[index] = step["path"], f"{_STORAGE}/disk/{index}"
            entries = [
                entry.copy() for entry in orders["entries"] if f"{entry['path']}/".startswith(f"{top}/")
            ]
            for entry in entries:
                entry["path"] = entry["path"][len(top) :]
            storage.create(made[index], entries, orders["owners"])
    return made


def _lay_beneath(
    directory: str, image: int, owns_kernel: bool, is_volatile: bool, ours: set[str] | None
) -> None:
    """Our entries become the upper layer, so no mount point is made by a path that the image controls.

    Given the mount points that are `ours`, all else is as it was built, and set-id bits count.
    """
    lower, work = f"{_STORAGE}/image", f"{_STORAGE}/work"
    os.mkdir(lower)
    mounts.attach(image, lower)
    if ours is not None:
        storage.take_owners(directory.rstrip("/"), lower, ours)
    flags = _SAFE if ours is None else mounts.MS_NODEV
    # Only a kernel's real root may use trusted attributes. Before Linux 6.6, a tmpfs has no others.
    libc.mount_overlay(
        directory,
        lower=lower,
        upper=directory,
        work=work,
        flags=flags,
        userxattr=not owns_kernel,
        volatile=is_volatile,
    )


def _mount_proc(target: str, hidden: list[str], read_only: list[str]) -> None:
    libc.mount("proc", target, "proc", _SAFE | mounts.MS_NOEXEC)
    for name in hidden + read_only:
        path = f"{target}/{name}"
        if os.path.exists(path):
            mounts.attach(mounts.clone_tree(os.devnull if name in hidden else path, device=True), path)
