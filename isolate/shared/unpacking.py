"""Writing out what `trees.pack` sent. The host does this too, with what a hostile guest sends."""

from __future__ import annotations

import errno
import os
import stat

from . import Violation, drafts, frames, plain, trees
from .drafts import Draft

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable
    from typing import Any

    from .messages import TreeEntry

_MOST_NAMED = 100


def stays_inside(depth: int, target: str) -> bool:
    """Only leading `..` is allowed: after a name, which may be another link, it could lead anywhere."""
    names = [name for name in target.split("/") if name not in ("", ".")]
    climbs = names.count("..")
    return not target.startswith("/") and climbs <= depth and names[:climbs] == [".."] * climbs


def replacing_mode(old: int, new: int) -> int:
    """The old mode, as executable as the new, and closed to whom the new is closed. Nobody else gains."""
    mode = old & 0o777 | 0o100 if new & 0o100 else old & (0o666 | new & 0o011)
    return mode & (0o700 | (0o070 if new & 0o070 else 0) | (0o007 if new & 0o007 else 0))


def checked_entry(record: dict[str, Any]) -> TreeEntry:
    return {
        "names": plain.field(record, "names", tuple),
        "kind": plain.field(record, "kind", str),
        "mode": plain.field(record, "mode", int),
        "modified": max(-(2**63), min(plain.field(record, "modified", int), 2**63 - 1)),
        "target": plain.field(record, "target", str),
        "group": plain.field(record, "group", int) % 2**63 if "group" in record else 0,
    }


class _Directory:
    """One of the destination's, with what is still to be done in it. The outermost's `name` is its path."""

    __slots__ = ("children", "drafts", "is_new", "mode", "modified", "name", "parent")

    def __init__(self, parent: _Directory | None, name: str) -> None:
        self.parent, self.name = parent, name
        self.children: list[_Directory] = []
        self.drafts: list[Draft] = []
        self.is_new = False
        self.mode: int | None = None
        self.modified: int | None = None
        if parent:
            parent.children.append(self)

    def path(self) -> str:
        return os.path.join(self.parent.path(), self.name) if self.parent else self.name

    def discard_by_path(self) -> None:
        for child in self.children:
            child.discard_by_path()
        for draft in self.drafts:
            draft.discard_by_path(self.path())


class Unpacker:
    """Writes a packed tree to `top`, merging it with what is there. Nothing is replaced before `finish`.

    A directory never replaces a file, nor a file a directory. Call `finish` once it is `complete`, and
    `close` in any case.

    Args:
        spare: A directory for the drafts that cannot lie beside their files.
        file_top: Where it goes instead, if it is one file.
        on_host: The sender is not trusted. Links that lead out of the tree are left out, the umask applies,
            and the owner can use every new directory.
        spared: Paths beneath `top` that are not to be written.
        mount_sources: Files that have to keep their inodes.
        shared: Paths that the sender can write to. No file within one is linked to another.

    Attributes:
        left_out: The first special files and refused links.
        left_alone: The first of `spared` that were sent.
        prefix: What the name of each draft starts with.
    """

    def __init__(
        self,
        top: str,
        spare: str,
        *,
        file_top: str | None = None,
        on_host: bool = False,
        spared: Container[str] = (),
        mount_sources: Container[str] = (),
        shared: Iterable[str] = (),
        max_entries: int = 2**63,
        max_bytes: int = 2**63,
    ) -> None:
        self.complete = False
        self.left_out: list[str] = []
        self.left_alone: list[str] = []
        self.prefix = drafts.new_prefix()
        self._top, self._file_top, self._spare = top, file_top or top, spare
        self._on_host = on_host
        self._spared, self._mount_sources = spared, mount_sources
        self._shared = tuple(os.path.join(path, "") for path in shared)
        self._entries_left, self._bytes_left = max_entries, max_bytes
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._root: _Directory | None = None
        self._is_one_file = False
        # The directories that lead to the last entry, and their names. A spared one is None.
        self._way: list[tuple[_Directory, int] | None] = []
        self._names: tuple[str, ...] = ()
        self._path = top
        self._drafts_made = 0
        self._file: TreeEntry | None = None  # whose content is arriving
        self._draft: Draft | None = None  # where that goes, unless it is not needed
        self._may_be_same = False
        # For each group of hard links: its first's directory, present name, intended mode and identity.
        self._firsts: dict[int, tuple[_Directory, str, int, tuple[int, int]]] = {}

    def feed(self, data: bytes) -> None:
        try:
            for kind, _, _, payload in self._decoder.feed(data):
                self._take(kind, payload)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def finish(self) -> None:
        self._leave(0)
        if self._root:
            self._visit(self._root, None, self._publish)
        self._root = None

    def close(self) -> None:
        """Unless it has finished, remove the drafts, and the directories that were made for them."""
        if self._draft and self._way[-1]:
            self._draft.discard(self._way[-1][1])
        self._draft = None
        self._leave(0)
        root, self._root = self._root, None
        if root:
            self._visit(root, None, self._undo, lenient=True)

    def _take(self, kind: int, payload: bytes) -> None:
        if self.complete or (kind in (frames.DATA, frames.END)) != (self._file is not None):
            raise Violation("a tree's frames are out of order")
        if kind == frames.DATA:
            self._bytes_left -= len(payload)
            if self._bytes_left < 0:
                raise OSError(errno.EFBIG, "Larger than max_bytes")
            if self._draft:
                drafts.write_all(self._draft.fd, payload)
        elif kind == frames.END:
            self._end_file()
        elif kind == frames.MESSAGE:
            self._add(checked_entry(plain.decode_record(payload)))
        elif kind == frames.CLOSE and self._root:
            self.complete = True
        else:
            raise Violation("a tree's frames are out of order")

    def _add(self, entry: TreeEntry) -> None:
        self._entries_left -= 1
        if self._entries_left < 0 or self._is_one_file:
            raise OSError(errno.EFBIG, "The tree has too many entries")
        names, kind, target = entry["names"], entry["kind"], entry["target"]
        self._file = entry if kind == "file" else None
        if not self._root:
            self._add_top(entry)
            return
        self._enter_parent(names)
        relative, here = "/".join(names), self._way[-1]
        self._path = os.path.join(self._top, relative)
        if kind == "directory":
            self._names = names
        if not here or self._path in self._spared:
            if here and len(self.left_alone) < _MOST_NAMED:
                self.left_alone.append(relative)
            if kind == "directory":
                self._way.append(None)
        elif kind == "directory":
            self._way.append(self._enter(*here, names[-1], entry))
        elif kind == "file":
            self._begin_file(*here, names[-1], entry)
        elif kind == "link" and self._allows_link(len(names) - 1, target):
            self._add_link(*here, names[-1], target)
        elif len(self.left_out) < _MOST_NAMED:
            self.left_out.append(relative)

    def _allows_link(self, depth: int, target: str) -> bool:
        return trees.is_path(target) and (not self._on_host or stays_inside(depth, target))

    def _add_top(self, entry: TreeEntry) -> None:
        if entry["names"] or entry["kind"] not in ("file", "directory"):
            raise Violation("a tree does not begin with its top")
        self._is_one_file = entry["kind"] == "file"
        self._path = self._file_top if self._is_one_file else self._top
        existing, name = os.path.split(self._path) if self._is_one_file else (self._path, "")
        missing: list[str] = []
        while not os.path.lexists(existing):
            existing, step = os.path.split(existing)
            missing.append(step)
        self._root = _Directory(None, existing)
        here = self._root, trees.reach(existing)
        self._way.append(here)
        while missing:
            above, step = here[1], missing.pop()
            here = self._way[0] = self._enter(*here, step, None if missing or name else entry)
            os.close(above)
        if self._is_one_file:
            self._begin_file(*here, name or ".", entry)

    def _enter_parent(self, names: tuple[Any, ...]) -> None:
        name = names[-1] if 0 < len(names) <= trees.MAX_DEPTH else None
        if type(name) is not str or not trees.is_name(name):
            raise Violation("a tree names an entry outside itself")
        if names[:-1] != self._names[: len(names) - 1]:
            raise Violation("a tree names an entry before its directory")
        self._names = names[:-1]
        self._leave(len(names))

    def _leave(self, depth: int) -> None:
        while len(self._way) > depth:
            if here := self._way.pop():
                os.close(here[1])

    def _enter(
        self, parent: _Directory, fd: int, name: str, entry: TreeEntry | None
    ) -> tuple[_Directory, int]:
        directory = _Directory(parent, name)
        try:
            os.mkdir(name, entry["mode"] & 0o777 | 0o700 if entry else 0o777, dir_fd=fd)
            directory.is_new = True
        except FileExistsError:
            pass
        if entry and directory.is_new:
            directory.mode = None if self._on_host else entry["mode"] & 0o1777
            directory.modified = entry["modified"]
        return directory, trees.enter(name, fd)

    def _new_draft(self, name: str, old: os.stat_result | None) -> Draft:
        if old and stat.S_ISDIR(old.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        self._drafts_made += 1
        return Draft(name, f"{self.prefix}-{self._drafts_made}")

    def _add_link(self, directory: _Directory, fd: int, name: str, target: str) -> None:
        old = drafts.status_of(name, fd)
        if not (old and stat.S_ISLNK(old.st_mode) and os.readlink(name, dir_fd=fd) == target):
            self._draft = self._new_draft(name, old)
            self._draft.begin_as_symlink(fd, target)
            self._hand_in(directory)

    def _begin_file(self, directory: _Directory, fd: int, name: str, entry: TreeEntry) -> None:
        if f"{self._path}/".startswith(self._shared):
            entry["group"] = 0  # through this name, the sender could go on writing to the others
        old = drafts.status_of(name, fd)
        self._draft = draft = self._new_draft(name, old)
        old = old if old and stat.S_ISREG(old.st_mode) else None
        mode = replacing_mode(old.st_mode, entry["mode"]) if old else entry["mode"] & 0o777
        # Within a tree the sender chooses the names, so it must not reach a file's other ones, elsewhere.
        keep_inode = self._path in self._mount_sources or bool(self._is_one_file and old and old.st_nlink > 1)
        if (
            entry["group"] in self._firsts
            and not keep_inode
            and self._link_to_first(directory, fd, old, mode)
        ):
            return
        seen = old and (old.st_mtime_ns, stat.S_IMODE(old.st_mode))
        self._may_be_same = seen == (entry["modified"], mode)
        on_host = self._on_host
        draft.begin(fd, old, mode, self._spare, umask=on_host, keep_inode=keep_inode, unnamed=on_host)

    def _link_to_first(self, directory: _Directory, fd: int, old: os.stat_result | None, mode: int) -> bool:
        """Return whether that worked. If not, it becomes a file of its own."""
        assert self._draft
        assert self._file
        firsts_directory, first, firsts_mode, identity = self._firsts[self._file["group"]]
        parent = trees.reach(firsts_directory.path())
        try:
            status = os.stat(first, dir_fd=parent, follow_symlinks=False)
            if (status.st_dev, status.st_ino) != identity:
                return False
            if old and os.path.samestat(old, status):
                self._draft = None
                return True
            if mode != firsts_mode or (old and (old.st_uid, old.st_gid) != (status.st_uid, status.st_gid)):
                return False
            if old and drafts.acl_of(self._draft.name, fd) != drafts.acl_of(first, parent):
                return False
            self._draft.begin_as_hard_link(fd, first, parent, status)
        except OSError:
            return False  # it is in another mount, or this file system has no hard links
        finally:
            os.close(parent)
        self._hand_in(directory)
        return True

    def _end_file(self) -> None:
        entry, draft, here = self._file, self._draft, self._way[-1]
        self._file = None
        if not (entry and draft and here):
            return
        directory, fd = here
        # A file that has not changed keeps its inode, and so its other names and whoever has it open.
        is_same = self._may_be_same and draft.is_same(fd)
        # On the host, a file that was there may be protected, or have names elsewhere. It gains no more.
        if entry["group"] and (not self._on_host if is_same else not draft.in_place):
            name = draft.name if is_same else draft.label
            status = os.stat(name, dir_fd=fd, follow_symlinks=False) if is_same else os.fstat(draft.fd)
            self._firsts[entry["group"]] = directory, name, draft.mode, (status.st_dev, status.st_ino)
        if is_same:
            draft.discard(fd)
            self._draft = None
        else:
            draft.seal(fd, entry["modified"])
            self._hand_in(directory)

    def _hand_in(self, directory: _Directory) -> None:
        assert self._draft
        directory.drafts.append(self._draft)
        self._draft = None

    def _visit(
        self,
        directory: _Directory,
        parent: int | None,
        work: Callable[[_Directory, int | None, int], None],
        *,
        lenient: bool = False,
    ) -> None:
        """The innermost come first."""
        try:
            fd = trees.reach(directory.name) if parent is None else trees.enter(directory.name, parent)
            try:
                for child in directory.children:
                    self._visit(child, fd, work, lenient=lenient)
                work(directory, parent, fd)
            finally:
                os.close(fd)
        except OSError:
            if not lenient:
                raise
            directory.discard_by_path()

    @staticmethod
    def _publish(directory: _Directory, parent: int | None, fd: int) -> None:
        name = ""
        try:
            for draft in directory.drafts:
                name = draft.name
                draft.publish(fd)
            name = ""
            if directory.modified is not None:
                os.utime(directory.name, ns=(directory.modified,) * 2, dir_fd=parent, follow_symlinks=False)
            if directory.mode is not None:
                os.chmod(directory.name, directory.mode, dir_fd=parent)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.join(directory.path(), name)) from None

    @staticmethod
    def _undo(directory: _Directory, parent: int | None, fd: int) -> None:
        for draft in directory.drafts:
            draft.discard(fd)
        if directory.is_new:
            os.rmdir(directory.name, dir_fd=parent)
