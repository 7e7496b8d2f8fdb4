"""Placing files in an image's tree, as a layer on top of it."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from collections.abc import Iterable

from ..images.budget import Budget
from ..images.image import Defect
from ..images.originals import Attributes
from ..images.packing import Item, LayerWriter
from ..plan.links import resolved
from ..shared import trees
from .deadline import NO_DEADLINE, Deadline

_CLAUSE = r"([ugoa]*)((?:[-+=][rwxXst]*)+)"
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_WHAT = {"r": 0o444, "w": 0o222, "x": 0o111, "X": 0o111, "s": 0o6000, "t": 0o1000}


def is_mode(text: str) -> bool:
    return bool(re.fullmatch(rf"0*[0-7]{{1,4}}|{_CLAUSE}(,{_CLAUSE})*", text))


def changed_mode(text: str, mode: int, is_directory: bool) -> int:
    """As `chmod` would make it."""
    if text.isdigit():
        return int(text, 8)
    for letters, actions in re.findall(_CLAUSE, text):
        whose = _bits(_WHO, letters or "a")
        for sign, rights in re.findall(r"([-+=])(\w*)", actions):
            bits = whose & _bits(_WHAT, rights if is_directory or mode & 0o111 else rights.replace("X", ""))
            mode = mode & ~bits if sign == "-" else (mode & ~whose if sign == "=" else mode) | bits
    return mode


def _bits(table: dict[str, int], letters: str) -> int:
    bits = 0
    for letter in letters:
        bits |= table[letter]
    return bits


class Destination:
    """`root` is only read. Links in it are followed as they would be inside, and so are the layer's own."""

    def __init__(
        self,
        root: str,
        writer: LayerWriter,
        owner: tuple[int, int] | None,
        mode: str = "",
        deadline: Deadline = NO_DEADLINE,
    ) -> None:
        self._root, self._writer, self._owner, self._mode = root, writer, owner, mode
        self._deadline, self._budget = deadline, Budget()
        self._added: dict[str, tuple[int, str]] = {}
        self._directories: dict[str, str] = {}

    def is_directory(self, path: str) -> bool:
        return self._look(self.real(path))[0] == stat.S_IFDIR

    def real(self, path: str) -> str:
        if (real := resolved(path, lambda step: self._look(step)[1] or None)) is None:
            raise Defect(f"{path[:200]!r} is a loop of links in the image", "Choose another destination.")
        return real

    def make_directory(self, path: str, modified: int) -> str:
        """With any parents that are missing. Returns its real path."""
        if path not in self._directories:
            real, above = self.real(path), ""
            for name in filter(None, real.split("/")):
                above += f"/{name}"
                if not (kind := self._look(above)[0]):
                    self._write(Item(above, "directory", Attributes(*self._owner or (0, 0), 0o755), modified))
                elif kind != stat.S_IFDIR:
                    raise Defect(f"{above[:200]!r} is not a directory in the image", "Remove it first.")
            self._budget.keep_name(path + real)
            self._directories[path] = real
        return self._directories[path]

    def fill(self, directory: str, items: Iterable[Item]) -> None:
        """Their paths go on from `directory`, which keeps its own owner and mode."""
        for item in items:
            if not item.path:
                self.make_directory(directory, item.modified)
                continue
            if item.kind == "hardlink":
                parent, name = posixpath.split(directory.rstrip("/") + item.target)
                item = item._replace(target=posixpath.join(self.real(parent), name))
            self.put(directory.rstrip("/") + item.path, item)

    def put(self, path: str, item: Item) -> None:
        parent, name = posixpath.split(path)
        path = posixpath.join(self.make_directory(parent, item.modified), name)
        kind = self._look(path)[0]
        if item.kind == "directory" and kind == stat.S_IFLNK and self.is_directory(path):
            return  # such as /lib, where it leads to /usr/lib
        if kind == stat.S_IFDIR and item.kind != "directory":
            raise Defect(f"a file cannot replace the directory {path[:200]!r}", "Remove that first.")
        if kind == stat.S_IFLNK:
            self._directories.clear()
        uid, gid, mode, capabilities = item.attributes
        if self._mode and item.kind != "link":
            mode = changed_mode(self._mode, mode, item.kind == "directory")
        attributes = Attributes(*self._owner or (uid, gid), mode, capabilities)
        self._write(item._replace(path=path, attributes=attributes))

    def _write(self, item: Item) -> None:
        kind = {"directory": stat.S_IFDIR, "link": stat.S_IFLNK}.get(item.kind, stat.S_IFREG)
        self._budget.keep_name(item.path + item.target)
        self._added[item.path] = kind, item.target * (kind == stat.S_IFLNK)
        self._writer.add(item._replace(content=lambda: self._deadline.each(item.content())))

    def _look(self, path: str) -> tuple[int, str]:
        """The type of what is at a path whose parents are no links, or zero, and its target if it has one."""
        self._deadline.check()
        if path in self._added:
            return self._added[path]
        try:
            # What this layer has replaced may still be a link in the tree, and lead anywhere on the host.
            parent = trees.reach(self._root + posixpath.dirname(path))
        except (FileNotFoundError, NotADirectoryError):
            return 0, ""
        try:
            name = posixpath.basename(path) or "."
            kind = stat.S_IFMT(os.lstat(name, dir_fd=parent).st_mode)
            return kind, os.readlink(name, dir_fd=parent) if kind == stat.S_IFLNK else ""
        except FileNotFoundError:
            return 0, ""
        finally:
            os.close(parent)
