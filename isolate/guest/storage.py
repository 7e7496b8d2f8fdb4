"""The sandbox's own files: one size-limited file system behind all of its writable directories."""

from __future__ import annotations

import os
import stat

from ..shared import libc
from ..shared.trees import HIDDEN_NOTICE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Literal

    from ..shared.messages import Entry, StorageMount


def create(base: str, entries: list[Entry], owners: dict[str, tuple[int, int]] | None) -> None:
    """Make directories, files and links beneath `base`, parents first. `owners` gives each owner's ids."""
    previous_mask = os.umask(0)
    notice = ""
    for entry in entries:
        path = base + entry["path"]
        if entry["kind"] == "directory":
            os.mkdir(path, entry["mode"])
        elif entry["kind"] == "link":
            os.symlink(entry["content"], path)
        elif notice and entry["content"] == HIDDEN_NOTICE:
            os.link(notice, path)  # or each would take a page of limits.disk
        else:
            notice = path if entry["content"] == HIDDEN_NOTICE else notice
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry["mode"])
            if entry["content"]:
                os.write(fd, os.fsencode(entry["content"]))
            os.close(fd)
        if owners:
            os.lchown(path, *owners[entry["owner"]])
    os.umask(previous_mask)


def take_owners(upper: str, lower: str, skipped: Container[str]) -> None:
    """An overlay shows a directory as its upper layer has it. Make ours there look like the image's own."""
    for name in os.listdir(upper):
        ours, theirs = f"{upper}/{name}", f"{lower}/{name}"
        if ours in skipped or not os.path.lexists(theirs):
            continue
        status = os.lstat(theirs)
        if stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(os.lstat(ours).st_mode):
            take_owners(ours, theirs, skipped)
            os.chown(ours, status.st_uid, status.st_gid)
            os.chmod(ours, stat.S_IMODE(status.st_mode))
            os.utime(ours, ns=(status.st_mtime_ns,) * 2)


def mount_scratch(
    base: str,
    entries: list[Entry],
    owners: dict[str, tuple[int, int]] | None,
    mounts: list[StorageMount],
    layered_root: bool = False,
    keeps_owners: bool = False,
) -> str | None:
    """Spread the file system at `base` over the writable directories, for a runtime that cannot.

    `mounts` are in order, parents first. A "scratch" one starts with its `entries` alone, and a "layered" one
    shows what was there too. A "runtime" one is the runtime's own mount, which is about to be covered: it is
    set aside first, and put back in its turn. With `layered_root` all of this goes into a writable view of
    the root, whose path is returned.
    """
    own = f"{base}/own"
    create("", [{"kind": "directory", "path": own, "mode": 0o755, "content": "", "owner": "root"}], owners)
    create(own, entries, owners)
    if keeps_owners:
        take_owners(own, "", {own + mount["path"] for mount in mounts})
    root = _layer("/", own, f"{base}/root") if layered_root else ""
    sources = []
    for number, mount in enumerate(mounts):
        path, aside = mount["path"], f"{base}/aside-{number}"
        if mount["kind"] == "runtime":
            kind: Literal["directory", "file"] = "directory" if os.path.isdir(path) else "file"
            create("", [{"kind": kind, "path": aside, "mode": 0o700, "content": "", "owner": "root"}], None)
            libc.mount(path, aside, flags=libc.MS_BIND)
            sources.append(aside)
        elif mount["kind"] == "layered":
            sources.append(root + path if root else _layer(path, own + path, aside))
        else:
            sources.append(own + path)
    for number, mount in enumerate(mounts):
        libc.mount(sources[number], root + mount["path"], flags=libc.MS_BIND)
    if not root:
        libc.detach(base)
    return root or None


def _layer(lower: str, upper: str, target: str) -> str:
    os.mkdir(target)
    libc.mount_overlay(target, lower=lower, upper=upper, work=f"{target}-work", flags=0, userxattr=False)
    return target
