"""A second tree of a cached image, in which each file has the host id that stands for its owner.

It has set-id files, so it lies in a directory that only the caller can enter. The ids are those of a
rootless engine, but for one thing: the image's `USER` and its root trade places, so the caller is that user.
"""

from __future__ import annotations

import os

from ..errors import UnsupportedError
from ..linux.idmap import IdMap, is_privileged
from . import originals, progress
from .owned_helper import GET_IDS, run
from .store import OwnedTrees


def check_ids(ids: IdMap, highest: tuple[int, int]) -> None:
    """Raise unless the host can map all ids up to the `highest` uid and gid."""
    if not ids.has_pool:
        raise UnsupportedError(f"as_built: the image's owners need subordinate ids. {GET_IDS}.")
    for kind, side, id in ("uid", ids.users, highest[0]), ("gid", ids.groups, highest[1]):
        if id >= side.count:
            remedy = f"{GET_IDS}, or build" if id < 65536 else "Build"
            raise UnsupportedError(
                f"as_built: the image uses the {kind} {id}, and this host maps only 0 to {side.count - 1}. "
                f"{remedy} the image with lower ids. backend='firecracker' takes any id."
            )


def owned_tree(root: str, ids: IdMap, user: tuple[int, int], *, is_images_user: bool = True) -> str:
    """The copy of `root` for these ids, made if need be. The caller holds the image, against `prune`."""
    name = name_of(root, ids) + ("" if is_images_user else f"-{user[0]}-{user[1]}")
    trees = OwnedTrees()
    directory = trees.directory(f"sha256:{name}")
    try:
        if not os.path.exists(directory):
            trees.sweep()
        with trees.working_on(name) as work:
            if not os.path.exists(directory):
                os.mkdir(f"{work}/owned", 0o700)
                progress.say("Giving the image's files their owners")
                copy(root, f"{work}/owned/root", ids, user)
                os.rename(f"{work}/owned", directory)
    except OSError as error:
        raise trees.failure(error) from error
    return f"{directory}/root"


def name_of(root: str, ids: IdMap) -> str:
    numbers = (str(id) for side in (ids.users, ids.groups) for id in (side.own, side.pool_start))
    return "-".join([os.path.basename(os.path.dirname(root)), *numbers])


def copy(
    source: str, target: str, ids: IdMap, user: tuple[int, int], written: list[str] | None = None
) -> None:
    """Given the paths that were `written` in `source` since an earlier copy, bring that up to date."""
    # An ordinary user's helper sees the ids as the sandbox will. Root's sees the host's.
    maps = (ids.users.swapped(user[0]), ids.groups.swapped(user[1])) if is_privileged() else None
    orders = {"source": source, "target": target, "attributes": originals.attributes(source), "maps": maps}
    run({**orders, "written": written}, lambda pid: ids.apply(pid, user))
