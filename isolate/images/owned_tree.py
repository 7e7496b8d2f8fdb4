"""A second tree of a cached image, in which each file has the host id that stands for its owner.

It has set-id files, so it lies in a directory that only the caller can enter. The ids are those of a
rootless engine, but for one thing: the image's `USER` and its root trade places, so the caller is that user.
"""

from __future__ import annotations

import errno
import json
import os
import subprocess
import sys
from typing import Any

from ..errors import BackendUnavailableError, UnsupportedError, printable
from ..linux.idmap import IdMap, is_privileged
from . import originals, progress
from .store import OWNED, Store, key_of

_PROGRAM = os.path.join(os.path.dirname(__file__), "owned_copy.py")
_GET_IDS = "Install newuidmap (package uidmap), and give yourself 65536 ids in /etc/subuid and /etc/subgid"


def check_ids(ids: IdMap, highest: tuple[int, int]) -> None:
    """Raise unless the host can map all ids up to the `highest` uid and gid."""
    if not ids.has_pool:
        raise UnsupportedError(f"as_built: the image's owners need subordinate ids. {_GET_IDS}.")
    for kind, side, id in ("uid", ids.users, highest[0]), ("gid", ids.groups, highest[1]):
        if id >= side.count:
            remedy = f"{_GET_IDS}, or build" if id < 65536 else "Build"
            raise UnsupportedError(
                f"as_built: the image uses the {kind} {id}, and this host maps only 0 to {side.count - 1}. "
                f"{remedy} the image with lower ids. backend='firecracker' takes any id."
            )


def owned_tree(root: str, ids: IdMap, user: tuple[int, int]) -> str:
    """The tree beside `root` for these ids, made if need be. The caller holds the image, against `prune`."""
    name = "-".join(str(id) for side in (ids.users, ids.groups) for id in (side.own, side.pool_start))
    directory = f"{os.path.dirname(root)}/{OWNED}{name}"
    if not os.path.exists(directory):
        store = Store()
        try:
            store.sweep()
            with store.working_on(key_of(directory)) as work:
                if not os.path.exists(directory):
                    os.mkdir(f"{work}/owned", 0o700)
                    _copy(root, f"{work}/owned/root", ids, user)
                    os.rename(f"{work}/owned", directory)
        except OSError as error:
            raise store.failure(error) from error
    return f"{directory}/root"


def _copy(source: str, target: str, ids: IdMap, user: tuple[int, int]) -> None:
    progress.say("Giving the image's files their owners")
    # An ordinary user's helper sees the ids as the sandbox will. Root's sees the host's.
    maps = (ids.users.swapped(user[0]), ids.groups.swapped(user[1])) if is_privileged() else None
    orders = {"source": source, "target": target, "attributes": originals.attributes(source), "maps": maps}
    _run(orders, ids, user)


def remove(directory: str) -> None:
    """Remove what belongs to the caller's subordinate ids."""
    _run({"remove": directory}, IdMap.choose(with_pool=True), (0, 0))


def _run(orders: dict[str, Any], ids: IdMap, user: tuple[int, int]) -> None:
    argv = [sys.executable, "-I", "-S", _PROGRAM, *([] if is_privileged() else ["unshare"])]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as helper:
        assert helper.stdout
        try:
            if helper.stdout.read(1) and not is_privileged():
                ids.apply(helper.pid, user)
            code, words = helper.communicate(json.dumps(orders).encode())
        except BaseException:
            helper.kill()
            raise
    if not helper.returncode:
        return
    cause = printable(os.fsdecode(words).strip()[-500:])
    if code.isdigit() and int(code) not in (errno.EPERM, errno.EINVAL):
        raise OSError(int(code), cause)
    raise BackendUnavailableError(
        f"The image cache cannot hold files of other users: {cause}.",
        f"It takes unprivileged user namespaces, and ISOLATE_CACHE on a local disk. {_GET_IDS}.",
    )
