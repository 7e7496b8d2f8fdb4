"""Reading the files of a tree, and writing files as a layer."""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, NamedTuple

from ..shared import lock_keeping, trees
from .budget import Budget
from .image import Defect
from .layers import WHITEOUT
from .originals import Attributes
from .streams import CHUNK

TYPES = {
    "file": tarfile.REGTYPE,
    "directory": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hardlink": tarfile.LNKTYPE,
    "fifo": tarfile.FIFOTYPE,
    "deleted": tarfile.REGTYPE,
}


class Item(NamedTuple):
    """One file. `path` is absolute, and `kind` is one of `TYPES`. Hard links share their `inode`."""

    path: str
    kind: str
    attributes: Attributes = Attributes(0, 0, 0o755)
    modified: int = 0
    size: int = 0
    target: str = ""
    content: Callable[[], Iterable[bytes]] = tuple
    inode: tuple[int, int] | None = None


def walk(
    root: str,
    top: str,
    owners: Mapping[str, Attributes],
    skips: Callable[[str], bool] = lambda path: False,
) -> Iterator[Item]:
    """`top`, a path in the tree, and all beneath it, parents first. No link is followed.

    A file is root's unless `owners` names it. Sockets, devices and FIFOs are left out, as in any image.
    """
    pending = [top]
    while pending:
        path = pending.pop()
        directory, name = posixpath.split(root + path.rstrip("/"))
        parent = trees.reach(directory)
        try:
            status = os.lstat(name, dir_fd=parent)
            kind = trees.kind_of(status)
            target = os.readlink(name, dir_fd=parent) if kind == "link" else ""
            if kind == "directory":
                fd = trees.open_to_list(name, parent)
                try:
                    children = [posixpath.join(path, child) for child in sorted(os.listdir(fd), reverse=True)]
                finally:
                    os.close(fd)
                pending += (child for child in children if not skips(child))
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(parent)
        attributes = owners.get(path) or Attributes(0, 0, stat.S_IMODE(status.st_mode))
        if kind == "file":
            inode = (status.st_dev, status.st_ino) if status.st_nlink > 1 else None
            content = functools.partial(_read, directory, name)
            yield Item(path, kind, attributes, int(status.st_mtime), status.st_size, "", content, inode)
        elif kind != "other":
            yield Item(path, kind, attributes, int(status.st_mtime), target=target)


def _read(directory: str, name: str) -> Iterator[bytes]:
    parent = trees.reach(directory)
    try:
        fd = trees.open_to_read(name, parent)
    finally:
        os.close(parent)
    try:
        while chunk := os.read(fd, CHUNK):
            yield chunk
    finally:
        lock_keeping.close(fd)


class LayerWriter:
    def __init__(self, file: IO[bytes], budget: Budget | None = None) -> None:
        self._file, self._budget = file, budget
        self._hash = hashlib.sha256()
        self._size = 0
        self._first_names: dict[tuple[int, int], str] = {}
        self._inodes: dict[str, tuple[int, int] | None] = {}

    def add(self, item: Item) -> None:
        first = self._first_names.get(item.inode) if item.inode else None
        if first and self._inodes[first] == item.inode:  # it may have been replaced since
            item = Item(item.path, "hardlink", item.attributes, item.modified, target=first)
        elif item.inode:
            self._first_names[item.inode] = item.path
        if item.inode or item.path in self._inodes:
            self._inodes[item.path] = item.inode
        self.begin(item)
        end = self._size + item.size
        for chunk in item.content():
            self.write(chunk)
            if self._size > end:
                break
        if self._size != end:
            raise Defect(f"the file for {item.path!r} changed while it was being read", "Try again.")

    def begin(self, item: Item) -> None:
        """For a file whose content comes later: `write` has to be given as many bytes as its size."""
        directory, name = posixpath.split(item.path)
        if f"/{WHITEOUT}" in item.path:
            raise Defect(f"an image cannot hold {item.path[:200]!r}, which reads as a deletion", "Rename it.")
        header = tarfile.TarInfo(posixpath.join(directory, WHITEOUT * (item.kind == "deleted") + name)[1:])
        header.type, header.size, header.mtime = TYPES[item.kind], item.size, max(item.modified, 0)
        header.linkname = item.target.lstrip("/") if item.kind == "hardlink" else item.target
        header.uid, header.gid, header.mode, capabilities = item.attributes
        if capabilities:
            value = bytes.fromhex(capabilities).decode(errors="surrogateescape")
            header.pax_headers = {"SCHILY.xattr.security.capability": value}
        self.write(self._padding() + header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def write(self, data: bytes) -> None:
        if self._budget:
            self._budget.spend(len(data))
        self._hash.update(data)
        self._file.write(data)
        self._size += len(data)

    def finish(self) -> str:
        """Returns the layer's digest."""
        self.write(self._padding() + bytes(2 * tarfile.BLOCKSIZE))
        self._file.flush()
        return f"sha256:{self._hash.hexdigest()}"

    def _padding(self) -> bytes:
        return bytes(-self._size % tarfile.BLOCKSIZE)
