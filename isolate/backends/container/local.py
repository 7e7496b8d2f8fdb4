"""For an engine that has this machine's files: it lends them, and the agent arranges them."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack
from typing import TYPE_CHECKING

import attrs

from ...errors import BackendUnavailableError, PolicyError, UnsupportedError
from ...host.engine import Engine
from ...plan import Plan
from ...plan.devices import device_parts
from ...plan.host import host_userland, python_environment
from ...plan.layout import Bind, Layout, ancestors, is_within
from ...plan.sizing import sized
from ...plan.skeleton import PRIVATE, skeleton
from ..support.launcher.orders import disk_step
from ..support.wrapped import open_source
from . import engines, images, spec

if TYPE_CHECKING:
    from ..support.messages import HostMount

# For a root caller's guest on a rootful engine: in a block that neither useradd nor systemd hands out.
_UNUSED_ID = 0x7FF0_0000


def contents(plan: Plan, engine: Engine, cleanup: ExitStack) -> spec.Contents:
    policy, userland = plan.policy, host_userland()
    assert userland.python
    user, host_id = _ids(engine)
    if policy.as_built and not (engine.rootless and host_id == os.geteuid() != 0):
        raise UnsupportedError(
            "as_built: it takes a rootless engine that runs as the caller. Use one, or backend='process'."
        )
    if policy.allow_root and user[0]:
        raise UnsupportedError(
            "allow_root: on a rootful engine, root of the sandbox would be the host's. Use a rootless engine."
        )
    socket = os.path.realpath(engines.socket_path(engine) or "")
    for grant in policy.mounts:
        if grant.mode != "copy" and is_within(socket, str(grant.source)):
            raise PolicyError(
                f"mounts: {grant.source} would show the engine's socket, through which code can control the "
                "host. Mount only the files that are needed, or use mode='copy'."
            )
    # The first process needs these at their own paths, in order to start.
    first_root = Layout.of([*skeleton(allow_root=False), *userland.parts])
    lent = [mount for mount in first_root.mounts if isinstance(mount, Bind)]
    for bind in lent:
        _check_access(bind, host_id)
    # As a lent tree, an image is the same as at other depths, and none of it runs before the agent is done.
    plan = plan.unpacked(cleanup)
    if host_id != os.geteuid():  # the cache is the caller's alone
        plan = plan.without_copy_of_etc()
    disk = None
    if plan.on_disk:
        from . import disk as on_disk

        plan, disk = on_disk.prepare(plan, engine, user, cleanup)
    image, image_ids = plan.image_at("/")
    gpus = plan.gpus.kernel_parts() if plan.gpus else ()
    layout = Layout.of([*plan.layout.entries, *plan.layout.mounts, *device_parts(policy.devices), *gpus])
    layout = sized(layout, policy.limits)
    layout = attrs.evolve(layout, mounts=(*filter(None, [image]), *layout.mounts))
    orders = spec.orders(plan, layout, swapped=plan.user)
    if image_ids:
        orders["subordinate"] = image_ids.users.pool_start, image_ids.groups.pool_start
    passed_in = {*policy.devices, *(node.path for node in (plan.gpus.nodes if plan.gpus else ()))}
    for mount, step in zip(layout.mounts, orders["mounts"], strict=False):
        if isinstance(mount, Bind) and (not mount.device or mount.path in passed_in):
            _check_access(mount, host_id)
            if step["kind"] == "host":
                _lend(mount, step, lent)
    if disk:
        orders["disk"], orders["is_volatile"] = disk_step(disk.path), True
        _lend(Bind("/", disk.path, writable=True), orders["disk"], lent)
    return spec.Contents(
        plan=plan,
        image=images.of_entries(engine, first_root.entries),
        python=userland.python,
        environment=python_environment(),
        user=user,
        binds=lent,
        orders=orders,
        setup=plan.built_setup(),
        disk=disk,
    )


def _ids(engine: Engine) -> tuple[tuple[int, int], int | None]:
    """The ids to start as, and the host's user id behind them, if it is known."""
    if engine.rootless:
        return (0, 0), engines.owner(engine)
    if spec.has_feature(engine, "userns"):
        return (0, 0), None
    user = (os.geteuid(), os.getegid()) if os.geteuid() else (_UNUSED_ID, _UNUSED_ID)
    return user, user[0]


def _lend(mount: Bind, step: HostMount, lent: list[Bind]) -> None:
    """Tell `step` where the first process finds a source. It is added, unless a lent one holds it."""
    status = _status(mount.source)
    holders = (b for b in lent if is_within(mount.source, b.source) and b.writable >= mount.writable)
    holder = None if mount.device else next(holders, None)
    if holder is None:
        lent.append(holder := attrs.evolve(mount, path=f"{PRIVATE}/lent/{len(lent)}"))
    step["source"] = holder.path + mount.source[len(holder.source) :]
    step["identity"] = f"{status.st_dev}:{status.st_ino}"


def _status(source: str) -> os.stat_result:
    with ExitStack() as cleanup:
        return os.fstat(open_source(source, cleanup))


def _check_access(bind: Bind, host_id: int | None) -> None:
    """An engine cannot map owners, so a guest that is not the caller on the host has only its own rights."""
    if host_id == os.geteuid():
        return

    def allows(path: str, right: int) -> bool:
        status = _status(path)
        return status.st_uid == host_id or bool(status.st_mode & right)

    who = "another user" if host_id is None else f"the user {host_id}"
    readable = allows(bind.source, stat.S_IROTH) and all(
        allows(p, stat.S_IXOTH) for p in ancestors(bind.source)
    )
    if not (bind.granted or bind.device or readable):
        raise BackendUnavailableError(
            f"The engine runs containers as {who}, who cannot read {bind.source}.",
            "Run as the engine's user, or use a Python that everyone can read. Or give an image that has "
            "Python, with backend=Container(remote=True).",
        )
    if not readable or (bind.writable and not allows(bind.source, 0)):
        raise UnsupportedError(
            f"{'devices' if bind.device else 'mounts'}: the engine runs containers as {who}, who "
            f"{'does not own' if readable else 'cannot read'} {bind.source}. Run as that user, "
            "or use mode='copy'."
        )
