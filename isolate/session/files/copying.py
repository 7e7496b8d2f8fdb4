"""Reading the tree of a "copy" mount, as the frames that the guest puts in place for a snapshot too.

Nothing has run in the sandbox yet, so no file needs the draft that an upload makes. Another sandbox may
be able to write to the tree, so this goes by directory descriptor and follows no link.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Container, Generator, Iterator

from ...shared import frames, lock_keeping, saved, trees
from ...shared.saved import NO_ID

_MOST_NAMED = 100


class Copier:
    """`skipped` are relative to `top`, and so is `left_out`, which has the first special files."""

    def __init__(self, top: str, skipped: Container[str]) -> None:
        self.left_out: list[str] = []
        self._top, self._skipped = top, skipped
        self._first_names: dict[tuple[int, int], bytes] = {}

    def frames(self) -> Generator[bytes, None, None]:
        yield from self._children(trees.open_top(self._top), "", 1)

    def _children(self, fd: int, prefix: str, depth: int) -> Generator[bytes, None, None]:
        try:
            if depth > trees.MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"nested more than {trees.MAX_DEPTH} deep", prefix[:-1])
            for name, is_file in trees.listing(fd):
                path = prefix + name
                if path in self._skipped:
                    continue
                try:
                    yield from self._file(fd, name, path) if is_file else self._other(fd, name, path, depth)
                except FileNotFoundError:
                    continue  # deleted since it was listed
                except OSError as error:
                    if error.filename not in (name, None):
                        raise
                    raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(fd)

    def _other(self, parent: int, name: str, path: str, depth: int) -> Iterator[bytes]:
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        raw_path, modified = os.fsencode(f"/{path}"), status.st_mtime_ns
        if stat.S_ISDIR(status.st_mode):
            yield saved.pack("directory", raw_path, status.st_mode & 0o1777, modified=modified)
            yield from self._children(trees.open_to_list(name, parent), f"{path}/", depth + 1)
        elif stat.S_ISLNK(status.st_mode):
            target = os.fsencode(os.readlink(name, dir_fd=parent))
            yield saved.pack("link", raw_path, modified=modified, target=target)
        elif len(self.left_out) < _MOST_NAMED:
            self.left_out.append(path)

    def _file(self, parent: int, name: str, path: str) -> Iterator[bytes]:
        fd = lock_keeping.take_back(name, parent)
        if fd < 0:
            fd = os.open(name, trees.READ_ANY_KIND, dir_fd=parent)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            if trees.is_notice(fd, status):
                return
            raw_path, first = os.fsencode(f"/{path}"), b""
            if status.st_nlink > 1:
                first = self._first_names.get((status.st_dev, status.st_ino), b"")
                self._first_names.setdefault((status.st_dev, status.st_ino), raw_path)
            # Asking for one byte more shows, with no second call, that there is no more.
            data = os.read(fd, min(status.st_size + 1, saved.MOST_INLINE))
            size = len(data) if len(data) == status.st_size < saved.MOST_INLINE else saved.UNTIL_END
            mode, modified = status.st_mode & 0o777, status.st_mtime_ns
            yield saved.pack("file", raw_path, mode, NO_ID, NO_ID, modified, size, first, b"", data)
            if size == saved.UNTIL_END:
                while data := os.read(fd, frames.MAX_DATA):
                    yield frames.pack(frames.DATA, 0, 0, data)
                yield frames.pack(frames.END)
        finally:
            lock_keeping.close(fd)
