"""An image as an engine would run it: its own user and directory, and next to nothing of ours."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from ..errors import PolicyError, UnsupportedError, printable
from ..policy import Policy
from ..policy.policy import has_default_workdir
from .host import Userland
from .image import UNSEEN, read_table
from .layout import AnyMount, Entry
from .links import resolved
from .skeleton import skeleton

if TYPE_CHECKING:
    from ..images import Image
    from ..linux.idmap import IdMap

_FROM_SKELETON = ("/proc", "/etc/hostname", "/etc/hosts", "/etc/mtab", "/dev/shm")
_NO_ID = 2**32 - 1


@attrs.frozen
class Built:
    """The image's `USER`, which code runs as. `highest` is the largest uid and gid that it needs."""

    root: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    home: str
    workdir: str
    highest: tuple[int, int]
    is_images_user: bool = True

    @classmethod
    def of(cls, image: Image, other_user: str = "") -> Built:
        from ..images import originals

        root = str(image.root)
        settings = originals.settings(root)
        user, _, group = (other_user or settings.user).partition(":")
        account = find_account(root, "passwd", user or "0")
        is_root = user in ("", "root")
        name, uid, gid, home = (
            (account[0], _id(account[2]), _id(account[3]), account[5])
            if account
            else ("root" * is_root, 0 if is_root else _id(user), 0, "/")
        )
        if group:
            gid, groups = _id((find_account(root, "group", group) or ["", "", group])[2]), []
        else:
            groups = [_id(row[2]) for row in _rows(root, "group") if name and name in row[3].split(",")]
        highest = max(uid, settings.highest[0]), max(gid, *groups, settings.highest[1])
        home = posixpath.normpath("/" + home.lstrip("/"))
        workdir = real_path(root, settings.workdir)
        return cls(root, uid, gid, tuple(groups), name or str(uid), home, workdir, highest, not other_user)

    def applied_to(self, policy: Policy) -> Policy:
        return attrs.evolve(policy, workdir=self.workdir) if has_default_workdir(policy) else policy

    def userland(self, image: Image) -> Userland:
        identity = {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}
        return Userland((), {**UNSEEN.environment, **identity, **image.env}, None)

    def owned_tree(self) -> tuple[str, IdMap]:
        """For a backend that shares the host's files: the image with its owners, and the ids behind them."""
        from ..images.owned_tree import check_ids, owned_tree
        from ..linux.idmap import IdMap

        ids = IdMap.for_cache()
        check_ids(ids, self.highest)
        return owned_tree(self.root, ids, (self.uid, self.gid), is_images_user=self.is_images_user), ids


def resolve_with_originals(reference: str, cleanup: ExitStack) -> Image:
    from ..images import originals, resolve
    from ..images.resolution import add_originals

    image = resolve(reference, cleanup)
    if not image.cached:
        raise UnsupportedError(
            f"as_built: {image.root} is a root directory, which has no USER and whose owners are the host's. "
            "Give an image's name or archive."
        )
    if not originals.are_beside(image.root):
        add_originals(reference, image, cleanup)
    return image


def own_parts() -> Iterator[Entry | AnyMount]:
    """What an engine adds too. Where the image has one of these directories, it keeps its owner and mode."""
    yield from (part for part in skeleton(allow_root=False) if part.path in _FROM_SKELETON)
    yield Entry("/tmp", mode=0o1777)


def _rows(root: str, table: str) -> list[list[str]]:
    text = read_table(root + real_path(root, f"/etc/{table}")).replace("\0", "")
    rows = (line.split(":") for line in text.splitlines())
    return [row for row in rows if len(row) == (7 if table == "passwd" else 4) and row[2].isdecimal()]


def find_account(root: str, table: str, name: str) -> list[str] | None:
    return next((row for row in _rows(root, table) if row[2 if name.isdecimal() else 0] == name), None)


def _id(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 10 and int(text) < _NO_ID):
        raise PolicyError(
            printable(
                f"as_built: the image's USER needs {text[:100]!r}, which is neither an id nor in its "
                "/etc/passwd or /etc/group. Build it again with that account, or leave as_built out."
            )
        )
    return int(text)


def real_path(root: str, path: str) -> str:
    def target_of(step: str) -> str | None:
        try:
            return str(Path(root + step).readlink())
        except OSError:
            return None

    if (real := resolved(path, target_of)) is None:
        raise PolicyError(
            printable(f"as_built: the image's {path[:200]} is a loop of links. Build it again.")
        )
    return real
