"""Id-mapped mounts, through which a root caller's guest sees the host's files with the right owners."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ....errors import UnsupportedError
from ....linux import idmap, mounts, namespaces
from ....linux.idmap import Extent, IdMap
from ....plan.layout import Bind
from .client import ForkServer


def show_as_sandbox(tree: int, mount: Bind, ids: IdMap, server: ForkServer) -> None:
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


def show_with_owners(tree: int, cached: IdMap, ids: IdMap, server: ForkServer) -> None:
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
