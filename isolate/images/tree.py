"""The tree that layers are applied to.

The kernel is only ever given a directory descriptor and one name, and never follows a link. Links in a
path's parents are followed here, as they would be in a chroot, so nothing can lead out of the tree.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from .budget import Budget
from .originals import Attributes

Parts = tuple[str, ...]

_MAX_LINKS = 40
# Removal recurses, with a descriptor open at each level.
_MAX_DEPTH = 128


class Tree:
    """It starts empty. Given the attributes of a tree that is `already` at `path`, it goes on with that."""

    def __init__(self, path: str, budget: Budget, already: Mapping[str, Attributes] | None = None) -> None:
        if already is None:
            os.mkdir(path)
            os.chmod(path, 0o755)
        self._root = _open_directory(path, None)
        self._budget = budget
        # Entries are known by their directory's inode and their name, since paths have aliases.
        self._this_layer: set[tuple[int, str]] = set()
        self._left_out: set[tuple[int, str]] = set()
        self._directory_times: dict[int, float] = {}
        self._attributes: dict[int, Attributes] = {}
        self._written: set[int] = set()
        if already:
            self._attributes = {inode: already[name] for name, inode in self._inodes() if name in already}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._root)

    def begin_layer(self) -> None:
        self._this_layer.clear()

    def add_directory(self, path: Parts, given: Attributes, mtime: float) -> None:
        with self._directory(path[:-1], create=True) as parent:
            name = path[-1]
            self._this_layer.add(_key(parent, name))
            if not stat.S_ISDIR(_mode(parent, name)):
                _remove(parent, name)
                os.mkdir(name, 0o700, dir_fd=parent)
            with _opened(name, parent) as fd:
                os.fchmod(fd, given.mode & 0o1777 | 0o700)
                self._directory_times[os.fstat(fd).st_ino] = mtime
                self._note(os.fstat(fd), given)

    def add_file(self, path: Parts, given: Attributes, mtime: float, content: Iterable[bytes]) -> None:
        with self._replacing(path) as parent:
            fd = os.open(path[-1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            with open(fd, "wb") as file:
                file.writelines(content)
                file.flush()
                os.fchmod(fd, given.mode & 0o777 | 0o400)
                self._note(os.fstat(fd), given)
                os.utime(fd, (mtime, mtime))  # Python's cached bytecode is valid only with it.

    def add_symlink(self, path: Parts, target: str, given: Attributes, mtime: float) -> None:
        with self._replacing(path) as parent:
            os.symlink(target, path[-1], dir_fd=parent)
            os.utime(path[-1], (mtime, mtime), dir_fd=parent, follow_symlinks=False)
            self._note(os.lstat(path[-1], dir_fd=parent), given._replace(mode=0o777))

    def add_hard_link(self, path: Parts, target: Parts) -> None:
        with self._directory(target[:-1], create=False) as source:
            mode = _mode(source, target[-1])
            if not mode and _key(source, target[-1]) in self._left_out:
                self.leave_out(path)
            elif not mode or stat.S_ISDIR(mode):
                raise _failure(errno.EISDIR if mode else errno.ENOENT)
            elif path != target:
                with self._replacing(path) as parent:
                    os.link(target[-1], path[-1], src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
                    self._written.add(os.lstat(path[-1], dir_fd=parent).st_ino)

    def leave_out(self, path: Parts) -> None:
        """A device or FIFO is not made, but still replaces what was there."""
        with self._replacing(path) as parent:
            self._left_out.add(_key(parent, path[-1]))

    def hide(self, path: Parts) -> None:
        """Remove what earlier layers put at `path`."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            self._directory(path[:-1], create=False) as parent,
        ):
            self._hide(parent, path[-1])

    def hide_contents(self, path: Parts) -> None:
        """Remove what earlier layers put beneath `path`."""
        with self._directory(path, create=True) as fd:
            for name in os.listdir(fd):
                self._hide(fd, name)

    def finish(self) -> int:
        """Date the directories, now that nothing more enters them. Returns the bytes used on disk."""
        size = 0
        for _, _, names, fd in os.fwalk(dir_fd=self._root):
            own = os.fstat(fd)
            files = (os.lstat(name, dir_fd=fd) for name in names)
            size += own.st_blocks * 512 + sum(file.st_blocks * 512 // file.st_nlink for file in files)
            if (mtime := self._directory_times.get(own.st_ino)) is not None:
                os.utime(fd, (mtime, mtime))
        return size

    def attributes(self) -> dict[str, Attributes]:
        """By path: what the layers gave, wherever the tree does not show it."""
        return {path: given for path, inode in self._inodes() if (given := self._attributes.get(inode))}

    def take_changes(self) -> tuple[dict[str, Attributes], set[str]]:
        """The `attributes`, and the paths of all that was written since the last call."""
        inodes, written, self._written = dict(self._inodes()), self._written, set()
        attributes = {path: given for path, inode in inodes.items() if (given := self._attributes.get(inode))}
        return attributes, {path for path, inode in inodes.items() if inode in written}

    def _inodes(self) -> Iterator[tuple[str, int]]:
        for directory, directories, files, fd in os.fwalk(dir_fd=self._root):
            for name in (*directories, *files):
                yield f"{directory[1:]}/{name}", os.lstat(name, dir_fd=fd).st_ino

    def _note(self, status: os.stat_result, given: Attributes) -> None:
        self._written.add(status.st_ino)
        if given == Attributes(0, 0, stat.S_IMODE(status.st_mode)):
            self._attributes.pop(status.st_ino, None)  # the inode may have been a removed file's
        else:
            self._attributes[status.st_ino] = given

    def _hide(self, parent: int, name: str) -> None:
        # A whiteout may come after entries of its own layer, which it must spare.
        if _key(parent, name) not in self._this_layer:
            _remove(parent, name)
        elif stat.S_ISDIR(_mode(parent, name)):
            with _opened(name, parent) as fd:
                for child in os.listdir(fd):
                    self._hide(fd, child)

    @contextlib.contextmanager
    def _replacing(self, path: Parts) -> Iterator[int]:
        """Clear the way for `path`. Writing into the old file would change its hard links too."""
        with self._directory(path[:-1], create=True) as parent:
            _remove(parent, path[-1])
            self._this_layer.add(_key(parent, path[-1]))
            yield parent

    @contextlib.contextmanager
    def _directory(self, path: Parts, *, create: bool) -> Iterator[int]:
        pending = list(reversed(path))
        opened: list[int] = []
        links = 0
        try:
            while pending:
                name = pending.pop()
                parent = opened[-1] if opened else self._root
                if name == "..":
                    if opened:
                        os.close(opened.pop())
                elif stat.S_ISLNK(mode := _mode(parent, name)):
                    if (links := links + 1) > _MAX_LINKS:
                        raise _failure(errno.ELOOP)
                    target = os.readlink(name, dir_fd=parent)
                    while opened and target.startswith("/"):
                        os.close(opened.pop())
                    pending.extend(part for part in reversed(target.split("/")) if part not in ("", "."))
                elif len(opened) >= _MAX_DEPTH:
                    raise _failure(errno.ENAMETOOLONG)
                else:
                    if create:
                        self._this_layer.add(_key(parent, name))
                    if create and not mode:
                        self._budget.count_entry()
                        os.mkdir(name, 0o700, dir_fd=parent)
                    opened.append(_open_directory(name, parent))
                    if not mode:
                        os.fchmod(opened[-1], 0o755)
                        self._note(os.fstat(opened[-1]), Attributes(0, 0, 0o755))
            yield opened[-1] if opened else self._root
        finally:
            for fd in opened:
                os.close(fd)


def _open_directory(name: str, parent: int | None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextlib.contextmanager
def _opened(name: str, parent: int) -> Iterator[int]:
    fd = _open_directory(name, parent)
    try:
        yield fd
    finally:
        os.close(fd)


def _key(parent: int, name: str) -> tuple[int, str]:
    return os.fstat(parent).st_ino, name


def _mode(parent: int, name: str) -> int:
    """Zero if there is no such entry."""
    try:
        return os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return 0


def _remove(parent: int, name: str) -> None:
    if stat.S_ISDIR(mode := _mode(parent, name)):
        shutil.rmtree(name, dir_fd=parent)
    elif mode:
        os.unlink(name, dir_fd=parent)


def _failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))
