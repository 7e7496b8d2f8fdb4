"""Putting the files of a snapshot or a "copy" mount in place, before any code has run.

The frames are those that `saving` makes. The host has checked that each path is the sandbox's own to
write. No link is followed, so it stays so.
"""

from __future__ import annotations

import errno
import os
import stat

from ..shared import drafts, frames, saved, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..shared.saved import Record

_SET_ID = stat.S_ISUID | stat.S_ISGID
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Restorer:
    """The records' paths are beneath `top`. `mount_points` can be written, but not replaced.

    A "file" with a target is a hard link to that, and has its content too, in case no link can be made.
    """

    def __init__(self, top: str, chunks: Iterable[bytes], mount_points: list[str]) -> None:
        decoder = frames.Decoder(frames.MAX_DATA)
        self._frames = (frame for chunk in chunks for frame in decoder.feed(chunk))
        self._top = os.path.realpath(top).rstrip("/")
        self._mount_points = set(mount_points)
        self._directories: dict[str, Record] = {}
        # The directories from the root to the last file's, each with its descriptor.
        self._way: list[tuple[str, int]] = []
        # Whether a new file there gets the mode that it asks for. The umask or a default ACL may narrow it.
        self._gets_mode: dict[int, bool] = {}
        self._lost_set_id: list[str] = []
        self._closer = trees.Closer()

    def run(self) -> list[str]:
        """Return the first files whose set-id bits the sandbox may not set."""
        path = ""
        try:
            self._way.append(("", trees.reach("/")))
            for _, _, _, payload in self._frames:
                record = saved.unpack(payload)
                path = self._top + os.fsdecode(record[1])
                self._put(path, record)
            # Last and deepest first, since a mode may shut a directory, and a new file changes its time.
            for path in sorted(self._directories, reverse=True):
                self._describe(path, self._directories[path])
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            self._closer.flush()
            for _, fd in self._way:
                os.close(fd)
        return self._lost_set_id[:100]

    def _parent(self, path: str) -> tuple[int, str]:
        directory, _, name = path.rpartition("/")
        way = self._way
        if directory != way[-1][0]:
            self._gets_mode.clear()
            while not f"{directory}/".startswith(f"{way[-1][0]}/"):
                os.close(way.pop()[1])
            for step in directory[len(way[-1][0]) :].split("/")[1:]:
                above, fd = way[-1]
                way.append((f"{above}/{step}", trees.enter_or_make(step, fd)))
        return way[-1][1], name

    def _put(self, path: str, record: Record) -> None:
        kind, _, mode, _, _, _, _, target, capabilities, _ = record
        parent, name = self._parent(path)
        if kind == "directory":
            self._make_directory(parent, name, path)
            self._directories[path] = record
            return
        is_usual = kind == "file" and mode <= 0o777 and not target and not capabilities
        if is_usual and self._put_new_file(parent, name, record):
            return
        self._remove(parent, name, path)
        if kind == "file" and not (target and self._link_instead(target, parent, name, record)):
            fd = trees.open_regular(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, parent)
            try:
                self._write(fd, record)
            finally:
                os.close(fd)
        elif kind == "link":
            os.symlink(target, name, dir_fd=parent)
        elif kind == "fifo":
            os.mkfifo(name, 0o600, dir_fd=parent)
        elif kind == "hardlink":
            self._link(target, parent, name)
        if kind in ("file", "link", "fifo"):
            self._describe(path, record)

    def _put_new_file(self, parent: int, name: str, record: Record) -> bool:
        """In three system calls, as a rule. Return false if something is in its place."""
        _, _, mode, uid, gid, modified, _, _, _, _ = record
        try:
            fd = os.open(name, _NEW, mode, dir_fd=parent)
        except FileExistsError:
            return False
        try:
            self._write(fd, record)
            if uid != saved.NO_ID:
                os.fchown(fd, uid, gid)
            if mode not in self._gets_mode:
                self._gets_mode[mode] = stat.S_IMODE(os.fstat(fd).st_mode) == mode
            if not self._gets_mode[mode]:
                os.fchmod(fd, mode)
            os.utime(fd, ns=(modified, modified))
        finally:
            self._closer.add(fd)
        return True

    def _make_directory(self, parent: int, name: str, path: str) -> None:
        try:
            mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
        except FileNotFoundError:
            os.mkdir(name, 0o700, dir_fd=parent)
            return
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

    def _write(self, fd: int | None, record: Record) -> None:
        """Without a descriptor, the content is dropped."""
        kind, size, data = frames.MESSAGE, record[6], record[9]
        while kind:
            if fd is not None:
                drafts.write_all(fd, data)
            size -= len(data)  # `UNTIL_END` never comes to zero
            if not size or kind == frames.END:
                return
            kind, _, _, data = next(self._frames, (0, 0, 0, b""))
        raise OSError(errno.EIO, "The content was cut short")

    def _link(self, target: bytes, parent: int, name: str) -> None:
        directory, first = os.path.split(self._top + os.fsdecode(target))
        fd = trees.reach(directory)
        try:
            os.link(first, name, src_dir_fd=fd, dst_dir_fd=parent, follow_symlinks=False)
        finally:
            os.close(fd)

    def _link_instead(self, target: bytes, parent: int, name: str, record: Record) -> bool:
        try:
            self._link(target, parent, name)
        except OSError:
            return False  # this file system, or this wall, has no hard links
        self._write(None, record)
        return True

    def _describe(self, path: str, record: Record) -> None:
        kind, _, mode, uid, gid, modified, _, _, capabilities, _ = record
        parent, name = self._parent(path)
        if uid != saved.NO_ID:
            os.chown(name, uid, gid, dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(modified, modified), dir_fd=parent, follow_symlinks=False)
        if kind == "link":
            return
        try:
            os.chmod(name, mode, dir_fd=parent)
        except PermissionError:
            os.chmod(name, mode & ~_SET_ID, dir_fd=parent)
            self._lost_set_id.append(path)
        if capabilities:
            try:
                os.setxattr(path, "security.capability", capabilities, follow_symlinks=False)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EOPNOTSUPP):
                    raise
                self._lost_set_id.append(path)
