"""Which host ids stand behind the ids in a sandbox's user namespace."""

from __future__ import annotations

import functools
import os
import secrets
import select
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import attrs

from ..errors import UnsupportedError
from ..shared import swapped_ids

_IDS = swapped_ids.IDS
# Blocks that neither useradd nor systemd hands out, below the point where ids turn negative as ints.
_FIRST_FREE_BLOCK, _LAST_FREE_BLOCK = 0x7000, 0x7FF0
_CACHE_BLOCK = 0x7FF1
_HELPER_SECONDS = 30

# (id inside, id on the host, count), as in /proc/PID/uid_map.
Extent = tuple[int, int, int]


@attrs.frozen
class Ids:
    """The host id of the guest user, and a range for all other ids inside."""

    own: int
    pool_start: int = 0
    pool_size: int = 0

    def extents(self, inside: int) -> list[Extent]:
        """The map under which `own` is called `inside`, with the pool filling the ids around it."""
        below = min(inside, self.pool_size)
        above = min(self.pool_size, _IDS - 1) - below
        extents = [
            (0, self.pool_start, below),
            (inside, self.own, 1),
            (inside + 1, self.pool_start + below, above),
        ]
        return [extent for extent in extents if extent[2]]

    @property
    def count(self) -> int:
        """How many ids there are inside."""
        return min(self.pool_size + 1, _IDS)

    def swapped(self, inside: int) -> list[Extent]:
        """The map under which `own` is called 0, as in a rootless engine, and then trades with `inside`."""
        return [
            (first, self.pool_start + outer - 1 if outer else self.own, count)
            for first, outer, count in swapped_ids.extents(inside, self.count)
        ]


@attrs.frozen
class IdMap:
    users: Ids
    groups: Ids

    @property
    def has_pool(self) -> bool:
        return bool(self.users.pool_size and self.groups.pool_size)

    @classmethod
    def choose(cls, *, with_pool: bool) -> IdMap:
        """Unprivileged ids for one sandbox. The pool is left empty if the caller has none to give."""
        if is_privileged():
            block = _FIRST_FREE_BLOCK + secrets.randbelow(_LAST_FREE_BLOCK - _FIRST_FREE_BLOCK)
            return cls(*(_ids_for_root(name, block * _IDS, with_pool) for name in ("uid_map", "gid_map")))
        pooled = with_pool and shutil.which("newuidmap") and shutil.which("newgidmap")
        users, groups = (_subordinate(name) if pooled else None for name in ("subuid", "subgid"))
        if users and groups:
            return cls(Ids(os.geteuid(), *users), Ids(os.getegid(), *groups))
        return cls(Ids(os.geteuid()), Ids(os.getegid()))

    @classmethod
    def for_cache(cls) -> IdMap:
        """The ids of files that outlast a sandbox. Root's are none that a sandbox has, if it has a choice."""
        if is_privileged():
            return cls(*(_ids_for_root(name, _CACHE_BLOCK * _IDS, True) for name in ("uid_map", "gid_map")))
        return cls.choose(with_pool=True)

    @property
    def may_set_groups(self) -> bool:
        return is_privileged() or self.has_pool

    def apply(self, pid: int, inside: int | tuple[int, int]) -> None:
        """Write the maps of the user namespace that `pid` is waiting in. A uid and gid are `swapped`."""
        if isinstance(inside, int):
            users, groups = self.users.extents(inside), self.groups.extents(inside)
        else:
            users, groups = self.users.swapped(inside[0]), self.groups.swapped(inside[1])
        if self.has_pool and not is_privileged():
            _ask_helpers(pid, users, groups)
            return
        if not self.may_set_groups:
            Path(f"/proc/{pid}/setgroups").write_bytes(b"deny")
        write_maps(pid, users, groups)


def map_every_id(pid: int) -> None:
    """Give the user namespace that `pid` is waiting in the caller's ids, and all of its subordinate ones."""
    users, groups = [(0, os.geteuid(), 1)], [(0, os.getegid(), 1)]
    for name, extents in ("subuid", users), ("subgid", groups):
        for start, count in _subordinate_ranges(name):
            extents.append((extents[-1][0] + extents[-1][2], start, count))
    _ask_helpers(pid, users, groups)


def write_maps(pid: int, users: list[Extent], groups: list[Extent]) -> None:
    for name, extents in (("uid_map", users), ("gid_map", groups)):
        with open(f"/proc/{pid}/{name}", "wb", buffering=0) as file:
            file.write(b"".join(b"%d %d %d\n" % extent for extent in extents))


def is_privileged() -> bool:
    """Whether the caller is root with ids to give away. Under `unshare -r` it is an ordinary user renamed."""
    return os.geteuid() == 0 and len(_largest_range("uid_map")) > 1


def is_guest_id(uid: int) -> bool:
    """Whether `IdMap.choose` can give this host id to the guest user."""
    if not is_privileged():
        return uid == os.geteuid()
    block = min(max(uid // _IDS, _FIRST_FREE_BLOCK), _LAST_FREE_BLOCK - 1)
    return uid == _ids_for_root("uid_map", block * _IDS, with_pool=False).own


@functools.cache
def _largest_range(name: str) -> range:
    extents = [
        [int(word) for word in line.split()] for line in Path("/proc/self", name).read_text().splitlines()
    ]
    return max((range(first, first + count) for first, _, count in extents), key=len)


def _ids_for_root(name: str, start: int, with_pool: bool) -> Ids:
    available = _largest_range(name)
    block = range(start, start + _IDS)
    if block[0] not in available or block[-1] not in available:
        # Root of a container has few ids. The upper half is the least likely to be in use.
        block = available[len(available) // 2 :][:_IDS]
    return Ids(block[0], block[0] + 1, len(block) - 1 if with_pool else 0)


def _subordinate(name: str) -> tuple[int, int] | None:
    return max(_subordinate_ranges(name), key=lambda entry: entry[1], default=None)


def _subordinate_ranges(name: str) -> list[tuple[int, int]]:
    import pwd

    try:
        owners = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
        rows = [line.split(":") for line in Path("/etc", name).read_text().splitlines()]
        ranges = [(int(row[1]), int(row[2])) for row in rows if len(row) == 3 and row[0] in owners]
    except (KeyError, OSError, ValueError):
        return []
    return list(dict.fromkeys(ranges))


def _ask_helpers(pid: int, users: list[Extent], groups: list[Extent]) -> None:
    """Both at once, since each takes a good part of a start."""
    with ExitStack() as cleanup:
        helpers = {}
        for program, extents in ("newuidmap", users), ("newgidmap", groups):
            argv = [program, str(pid), *(str(number) for extent in extents for number in extent)]
            helper = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            helpers[program] = cleanup.enter_context(helper)
            cleanup.callback(helper.kill)
        for program, helper in helpers.items():
            assert helper.stderr
            # Not `communicate`: with a timeout, it sleeps for milliseconds between its looks at the process.
            poll = select.poll()
            poll.register(helper.stderr, select.POLLIN)
            words = helper.stderr.read().strip() if poll.poll(_HELPER_SECONDS * 1000) else None
            if words is None or helper.wait():
                raise UnsupportedError(
                    f"allow_root: {program} failed: {words or 'it said nothing'}. Check your entries in "
                    "/etc/subuid and /etc/subgid, and that this process may run set-uid programs."
                )
