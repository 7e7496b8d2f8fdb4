"""The guest's part of a snapshot: the files of one writable place, as frames.

Each is a record of `saved`, parents first, and then its content. A "listing" holds the names in
a directory, from which the host works out what was deleted.
"""

from __future__ import annotations

import errno
import os
import stat
import time

from ..shared import frames, saved, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from ..shared.messages import GivenEntry

KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link", stat.S_IFIFO: "fifo"}

_CLOCK_REALTIME_COARSE = 5


def now() -> int:
    """By the clock that stamps files, which lags the usual one."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


class Saver:
    """Leaves out the mount points in `skipped`, and what is still as the sandbox began.

    That is whatever matches its record in `given`, and an image's files whose inodes are older than `since`.
    """

    def __init__(self, top: str, skipped: list[str], given: list[GivenEntry], since: int | None) -> None:
        self._top = top
        self._skipped = set(skipped)
        self._given = {entry["path"]: entry for entry in given}
        self._given_parents = {os.path.dirname(path) for path in self._given}
        self._since = since
        self._first_names: dict[tuple[int, int], str] = {}
        # Only root of a sandbox can have set any capabilities.
        self._is_root = not os.geteuid()
        self._closer = trees.Closer()

    def frames(self) -> Iterator[bytes]:
        """Joined, since each write wakes the agent."""
        batch = bytearray()
        for frame in self._frames():
            if len(batch) + len(frame) > frames.MAX_DATA:
                yield bytes(batch)
                batch.clear()
            batch += frame
        yield bytes(batch)

    def _frames(self) -> Iterator[bytes]:
        directory, name = os.path.split(self._top)
        parent = trees.reach(directory)
        try:
            yield from self._visit(parent, name or ".", self._top, 0)
        finally:
            self._closer.flush()
            os.close(parent)
        yield frames.pack(frames.CLOSE)

    def _visit(self, parent: int, name: str, path: str, depth: int) -> Iterator[bytes]:
        try:
            if depth > trees.MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"Nested more than {trees.MAX_DEPTH} deep")
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            kind = KINDS.get(stat.S_IFMT(status.st_mode), "other")
            if kind == "directory":
                yield from self._directory(parent, name, path, status, depth)
            elif path in self._given or self._is_recent(status):
                yield from self._leaf(parent, name, path, status, kind)
        except FileNotFoundError:
            return  # deleted since it was listed
        except OSError as error:
            is_named = isinstance(error.filename, str) and error.filename.startswith("/")
            raise (error if is_named else OSError(error.errno, error.strerror, path)) from None

    def _is_recent(self, status: os.stat_result) -> bool:
        return self._since is None or status.st_ctime_ns >= self._since

    def _is_as_given(self, path: str, kind: str, status: os.stat_result) -> bool:
        entry = self._given.get(path)
        if not entry or entry["kind"] != kind:
            return False
        same_owner = entry["id"] is None or entry["id"] == status.st_uid == status.st_gid
        return same_owner and (kind == "link" or entry["mode"] == stat.S_IMODE(status.st_mode))

    def _directory(
        self, parent: int, name: str, path: str, status: os.stat_result, depth: int
    ) -> Iterator[bytes]:
        is_recent = self._is_recent(status)
        changed = not self._is_as_given(path, "directory", status) if path in self._given else is_recent
        if changed and path != "/":
            yield _record(path, "directory", status)
        with trees.Opened(parent, name, status, stat.S_IRUSR | stat.S_IXUSR):
            fd = trees.open_to_list(name, parent)
            try:
                children, prefix = trees.listing(fd), os.path.join(path, "")
                for child, is_file in children:
                    inner = prefix + child
                    if inner in self._skipped:
                        continue
                    if is_file and depth < trees.MAX_DEPTH and (whole := self._small_file(fd, child, inner)):
                        yield whole
                    else:
                        yield from self._visit(fd, child, inner, depth + 1)
            finally:
                os.close(fd)
        if path in self._given_parents or (is_recent and self._since is not None):
            listing = os.fsencode("/".join(child for child, _ in children))
            yield _record(path, "listing", status, len(listing))
            starts = range(0, len(listing), frames.MAX_DATA)
            yield from (frames.pack(frames.DATA, payload=listing[at : at + frames.MAX_DATA]) for at in starts)

    def _small_file(self, parent: int, name: str, path: str) -> bytes:
        """The usual file's frame, in three system calls. Any other gets none, and is left to `_visit`."""
        if self._since is not None or path in self._given:
            return b""
        try:
            fd = os.open(name, trees.READ_ANY_KIND, dir_fd=parent)
            try:
                status = os.fstat(fd)
                size = status.st_size
                if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or size > saved.MOST_INLINE:
                    return b""
                capabilities = _capabilities(fd) if self._is_root else b""
                data = os.read(fd, size)
            finally:
                self._closer.add(fd)
        except OSError:
            return b""
        return _record(path, "file", status, size, b"", capabilities, data) if len(data) == size else b""

    def _leaf(self, parent: int, name: str, path: str, status: os.stat_result, kind: str) -> Iterator[bytes]:
        given = self._given[path]["content"] if self._is_as_given(path, kind, status) else None
        identity = status.st_dev, status.st_ino
        if kind != "file":
            target = os.readlink(name, dir_fd=parent) if kind == "link" else ""
            if target != given:
                yield _record(path, kind, status, target=os.fsencode(target))
        elif status.st_nlink > 1 and identity in self._first_names:
            yield _record(path, "hardlink", status, target=os.fsencode(self._first_names[identity]))
        else:
            with trees.Opened(parent, name, status, stat.S_IRUSR):
                fd = trees.open_regular(name, os.O_RDONLY | os.O_NOFOLLOW, parent)
            try:
                size = os.fstat(fd).st_size
                if given is None or os.pread(fd, len(os.fsencode(given)) + 1, 0) != os.fsencode(given):
                    if status.st_nlink > 1:
                        self._first_names[identity] = path
                    yield _record(path, kind, status, size, b"", _capabilities(fd) if self._is_root else b"")
                    yield from _content(fd, size)
            finally:
                os.close(fd)


def _record(
    path: str,
    kind: str,
    status: os.stat_result,
    size: int = 0,
    target: bytes = b"",
    capabilities: bytes = b"",
    data: bytes = b"",
) -> bytes:
    mode, uid, gid = stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
    return saved.pack(
        kind, os.fsencode(path), mode, uid, gid, status.st_mtime_ns, size, target, capabilities, data
    )


def _capabilities(fd: int) -> bytes:
    """In the second revision, which names no root."""
    try:
        found = os.getxattr(fd, "security.capability")
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP, errno.EOVERFLOW):
            raise
        return b""
    return found and bytes([found[0] & 1, 0, 0, 2]) + found[4:20].ljust(16, b"\0")


def _content(fd: int, size: int) -> Iterable[bytes]:
    while size:
        chunk = os.read(fd, min(size, frames.MAX_DATA))
        if not chunk:
            raise OSError(errno.EAGAIN, "It shrank while it was being saved")
        size -= len(chunk)
        yield frames.pack(frames.DATA, payload=chunk)
