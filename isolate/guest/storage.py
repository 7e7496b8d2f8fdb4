"""The sandbox's own files: one size-limited file system behind all of its writable directories."""

from __future__ import annotations

import os

from . import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def create(base: str, entries: list[dict[str, Any]], owners: dict[str, int] | None) -> None:
    """Make directories, files and links beneath `base`, parents first. `owners` gives each owner's id."""
    previous_mask = os.umask(0)
    for entry in entries:
        path = base + entry["path"]
        if entry["kind"] == "directory":
            os.mkdir(path, entry["mode"])
        elif entry["kind"] == "link":
            os.symlink(entry["content"], path)
        else:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry["mode"])
            os.write(fd, os.fsencode(entry["content"]))
            os.close(fd)
        if owners:
            os.lchown(path, owners[entry["owner"]], owners[entry["owner"]])
    os.umask(previous_mask)


def mount_scratch(
    base: str, entries: list[dict[str, Any]], owners: dict[str, int] | None, mounts: list[dict[str, Any]]
) -> None:
    """Spread the file system at `base` over the writable directories, for a runtime that cannot.

    `mounts` are in order, parents first. Those that are not scratch are the runtime's own mounts, which a
    scratch directory is about to cover: they are set aside first, and put back in their turn.
    """
    create(base, entries, owners)
    sources = []
    for number, mount in enumerate(mounts):
        if mount["scratch"]:
            sources.append(base + mount["path"])
            continue
        sources.append(f"{base}/.aside-{number}")
        kind = "directory" if os.path.isdir(mount["path"]) else "file"
        create("", [{"kind": kind, "path": sources[-1], "mode": 0o700, "content": ""}], None)
        libc.mount(mount["path"], sources[-1], flags=libc.MS_BIND)
    for number, mount in enumerate(mounts):
        libc.mount(sources[number], mount["path"], flags=libc.MS_BIND)
    libc.detach(base)
