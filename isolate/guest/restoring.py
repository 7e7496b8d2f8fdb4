"""Putting a snapshot's files in place, before any code has run. The frames are those that `saving` makes.

The host has checked that each path is the sandbox's own to write. No link is followed, so it stays so.
"""

from __future__ import annotations

import errno
import os
import stat

from ..shared import frames, plain, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from ..shared.messages import SavedFile

_SET_ID = stat.S_ISUID | stat.S_ISGID


class Restorer:
    """`mount_points` can be written, but not replaced."""

    def __init__(self, chunks: Iterable[bytes], mount_points: list[str]) -> None:
        decoder = frames.Decoder(frames.MAX_DATA)
        self._payloads: Iterator[bytes] = (frame[3] for chunk in chunks for frame in decoder.feed(chunk))
        self._mount_points = set(mount_points)
        self._directories: dict[str, SavedFile] = {}
        self._held = ("", -1)
        self._lost_set_id: list[str] = []

    def run(self) -> list[str]:
        """Return the first files whose set-id bits the sandbox may not set."""
        path = ""
        try:
            for record in map(plain.decode, self._payloads):
                path = os.fsdecode(record["path"])
                self._put(path, record)
            # Last and deepest first, since a mode may shut a directory, and a new file changes its time.
            for path in sorted(self._directories, reverse=True):
                self._describe(path, self._directories[path])
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        return self._lost_set_id[:100]

    def _parent(self, path: str) -> tuple[int, str]:
        directory, name = os.path.split(path)
        if directory != self._held[0]:
            fd = trees.reach(directory, create=True)
            if self._held[0]:
                os.close(self._held[1])
            self._held = directory, fd
        return self._held[1], name

    def _put(self, path: str, record: SavedFile) -> None:
        (parent, name), kind = self._parent(path), record["kind"]
        if kind == "emptied":
            self._remove(parent, name, path)
            return
        if kind == "directory":
            self._make_directory(parent, name, path)
            self._directories[path] = record
            return
        self._remove(parent, name, path)
        if kind == "file":
            self._write(parent, name, record["size"])
        elif kind == "link":
            os.symlink(record["target"], name, dir_fd=parent)
        elif kind == "fifo":
            os.mkfifo(name, 0o600, dir_fd=parent)
        elif kind == "hardlink":
            _link(os.fsdecode(record["target"]), name, parent)
        if kind in ("file", "link", "fifo"):
            self._describe(path, record)

    def _make_directory(self, parent: int, name: str, path: str) -> None:
        try:
            mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
        except FileNotFoundError:
            mode = 0
        if not stat.S_ISDIR(mode):
            self._remove(parent, name, path)
            os.mkdir(name, 0o700, dir_fd=parent)
        elif ~mode & 0o700:
            os.chmod(name, stat.S_IMODE(mode) | 0o700, dir_fd=parent)

    def _remove(self, parent: int, name: str, path: str) -> None:
        """Mount points stay, with the way to them. Only one that is `path` itself is emptied."""
        try:
            mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISDIR(mode):
            if path not in self._mount_points:
                os.unlink(name, dir_fd=parent)
            return
        if ~mode & 0o700:
            os.chmod(name, 0o700, dir_fd=parent)
        fd = trees.open_to_list(name, parent)
        try:
            for child in os.listdir(fd):
                if f"{path}/{child}" not in self._mount_points:
                    self._remove(fd, child, f"{path}/{child}")
        finally:
            os.close(fd)
        if not any(f"{point}/".startswith(f"{path}/") for point in self._mount_points):
            os.rmdir(name, dir_fd=parent)
            self._directories.pop(path, None)

    def _write(self, parent: int, name: str, size: int) -> None:
        fd = trees.open_regular(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, parent)
        try:
            while size:
                data = next(self._payloads, b"")
                if not data:
                    raise OSError(errno.EIO, "The content was cut short")
                size -= len(data)
                while data:
                    data = data[os.write(fd, data) :]
        finally:
            os.close(fd)

    def _describe(self, path: str, record: SavedFile) -> None:
        parent, name = self._parent(path)
        if record["uid"] is not None and record["gid"] is not None:
            os.chown(name, record["uid"], record["gid"], dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(record["modified"],) * 2, dir_fd=parent, follow_symlinks=False)
        if record["kind"] == "link":
            return
        try:
            os.chmod(name, record["mode"], dir_fd=parent)
        except PermissionError:
            os.chmod(name, record["mode"] & ~_SET_ID, dir_fd=parent)
            self._lost_set_id.append(path)
        if capabilities := record.get("capabilities"):
            try:
                os.setxattr(path, "security.capability", capabilities, follow_symlinks=False)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EOPNOTSUPP):
                    raise
                self._lost_set_id.append(path)


def _link(first: str, name: str, parent: int) -> None:
    directory, first_name = os.path.split(first)
    fd = trees.reach(directory)
    try:
        os.link(first_name, name, src_dir_fd=fd, dst_dir_fd=parent, follow_symlinks=False)
    finally:
        os.close(fd)
