"""Replacing a file whole: the new content is written aside, and takes the old one's place when it is done.

That is a rename wherever one will do. It will not for a mount point, a file in a directory that cannot be
written, or one whose owner or other names would be lost. Such a file is overwritten from the finished draft.
"""

from __future__ import annotations

import errno
import os
import stat

from . import frames, lock_keeping, trees

_CANNOT_RENAME = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)
_ACL = "system.posix_acl_access"
# A capability or a signature vouches for the old content alone.
_KEPT_ATTRIBUTES = ("user.", _ACL)


def new_prefix() -> str:
    return f".isolate-{os.urandom(8).hex()}"


def status_of(name: str, parent: int) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=parent, follow_symlinks=False)
    except FileNotFoundError:
        return None


def acl_of(name: str, parent: int) -> bytes | None:
    path = f"/proc/self/fd/{parent}/{name}"
    return os.getxattr(path, _ACL, follow_symlinks=False) if _ACL in _attributes(path) else None


def write_all(fd: int, data: bytes | memoryview) -> None:
    while data:
        data = data[os.write(fd, data) :]


def open_unnamed(mode: int, parent: int | None, directory: str = ".") -> int:
    """A file that vanishes if its writer is killed, until `give_name`. It is -1 where there is none."""
    try:
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, mode, dir_fd=parent)
    except OSError:
        pass
    return -1


def give_name(file: int, name: str, parent: int) -> None:
    os.link(f"/proc/self/fd/{file}", name, dst_dir_fd=parent)


def overwrite(file: int, draft: int) -> None:
    """Give `file` the content of `draft`. A full disk stops this before it begins."""
    size, before = os.fstat(draft).st_size, os.fstat(file).st_size
    try:
        if size:
            os.posix_fallocate(file, 0, size)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
            os.ftruncate(file, before)
            raise
    for at in range(0, size, frames.MAX_DATA):
        write_all(file, os.pread(draft, frames.MAX_DATA, at))
    os.ftruncate(file, size)


class Draft:
    """The next content of `name`, kept as `label` until it is published. No link is followed.

    Each method takes the descriptor of the file's directory, so that any number of drafts can wait.
    """

    __slots__ = ("_exists", "_modified", "_old", "fd", "in_place", "label", "mode", "name")

    def __init__(self, name: str, label: str) -> None:
        self.name, self.label = name, label
        self.fd = -1
        self.mode = 0
        self.in_place = False
        self._exists = False
        self._modified: int | None = None
        self._old: tuple[int, int] | None = None  # the file that may be overwritten

    def begin(
        self,
        parent: int,
        old: os.stat_result | None,
        mode: int,
        spare: str,
        *,
        umask: bool = False,
        keep_inode: bool = False,
        unnamed: bool = False,
        path: str | None = None,
    ) -> None:
        """Open it for writing.

        Args:
            old: The regular file that it replaces, whose owner and extended attributes it gets.
            mode: Its permission bits. With `umask`, those of a new file are narrowed as usual.
            spare: A directory for the draft, should the file's own not be writable.
            keep_inode: Overwrite `old`. Without this, one that has other names is never overwritten.
            unnamed: Give it no name until it is sealed, so that a killed writer leaves nothing.
            path: That of `old`, if links on the way may be followed. It is quicker than going by `parent`.
        """
        if old and (keep_inode or old.st_nlink == 1):
            self._old, self.in_place = (old.st_dev, old.st_ino), keep_inode
        self.mode = mode
        try:
            self._create(parent, mode if umask and not old else 0o600, unnamed)
        except OSError as error:
            if not old or error.errno not in _CANNOT_RENAME:
                raise
            self.label, self.in_place = os.path.join(spare, self.label), True
            self._create(parent, 0o600, unnamed)
        path = path or f"/proc/self/fd/{parent}/{self.name}"
        if old and not self.in_place and not self._take_after(path, old):
            self.in_place = self._can_overwrite(parent)
            if not self.in_place and os.fstat(self.fd).st_gid != old.st_gid:
                self.mode &= ~0o070  # they were given to another group
        if not self.in_place and (old or not umask):
            _set_mode(self.fd, self.mode)

    def begin_as_symlink(self, parent: int, target: str) -> None:
        os.symlink(target, self.label, dir_fd=parent)
        self._exists = True

    def begin_as_hard_link(self, parent: int, first: str, firsts_parent: int, status: os.stat_result) -> None:
        """`first` has to be still the file that `status` is of."""
        os.link(first, self.label, src_dir_fd=firsts_parent, dst_dir_fd=parent, follow_symlinks=False)
        self._exists = True
        if not os.path.samestat(status, os.stat(self.label, dir_fd=parent, follow_symlinks=False)):
            self.discard(parent)
            raise OSError(errno.EBUSY, "Something else has taken its place")

    def is_same(self, parent: int) -> bool:
        """Whether the file holds what has been written here."""
        try:
            fd = trees.open_to_read(self.name, parent)
        except OSError:
            return False
        try:
            size, step = os.fstat(self.fd).st_size, frames.MAX_DATA
            return all(
                os.pread(fd, step, at) == os.pread(self.fd, step, at) for at in range(0, size + 1, step)
            )
        finally:
            lock_keeping.close(fd)

    def seal(self, parent: int, modified: int | None = None) -> None:
        """The content is whole. Raise now for what is known to stop `publish`."""
        if self.in_place:
            os.close(self._open_old(parent))
        self._modified = modified
        if modified is not None:
            os.utime(self.fd, ns=(modified, modified))
        if not self._exists:
            give_name(self.fd, self.label, parent)
            self._exists = True
        self._close()

    def publish(self, parent: int, *, durably: bool = False) -> None:
        if not self.in_place:
            try:
                os.rename(self.label, self.name, src_dir_fd=parent, dst_dir_fd=parent)
                self._exists = False
                return
            except OSError as error:
                if not self._old or error.errno not in _CANNOT_RENAME:
                    raise
        self._overwrite(parent, durably)
        self.discard(parent)

    def discard_by_path(self, directory: str) -> None:
        """For when no descriptor is left. A link on the way does no harm, since no other file has `label`."""
        self.label = os.path.join(directory, self.label)
        try:
            self.discard(None)
        except OSError:
            pass

    def discard(self, parent: int | None) -> None:
        """After `publish`, this does nothing."""
        self._close()
        if self._exists:
            self._exists = False
            try:
                os.unlink(self.label, dir_fd=parent)
            except FileNotFoundError:
                pass

    def _close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _create(self, parent: int, mode: int, unnamed: bool) -> None:
        self.fd = open_unnamed(mode, parent, os.path.dirname(self.label) or ".") if unnamed else -1
        if self.fd < 0:
            self.fd = os.open(self.label, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
            self._exists = True

    def _take_after(self, path: str, old: os.stat_result) -> bool:
        """Return whether it got the old file's owner and attributes."""
        new = os.fstat(self.fd)
        if _ACL in _attributes(self.fd):  # from its directory's default, which the old file may not follow
            os.removexattr(self.fd, _ACL)
        try:
            if new.st_gid != old.st_gid:
                os.fchown(self.fd, -1, old.st_gid)
            if new.st_uid != old.st_uid:
                os.fchown(self.fd, old.st_uid, -1)
            for name in _attributes(path):
                os.setxattr(self.fd, name, os.getxattr(path, name, follow_symlinks=False))
        except OSError:
            return False
        return True

    def _can_overwrite(self, parent: int) -> bool:
        try:
            os.close(self._open_old(parent))
        except OSError:
            return False
        return True

    def _open_old(self, parent: int) -> int:
        if not self._old:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        fd = trees.open_regular(self.name, os.O_WRONLY | os.O_NOFOLLOW, parent)
        status = os.fstat(fd)
        if (status.st_dev, status.st_ino) != self._old:
            os.close(fd)
            raise OSError(errno.EBUSY, "Something else has taken its place")
        return fd

    def _overwrite(self, parent: int, durably: bool) -> None:
        self.fd = trees.open_regular(self.label, os.O_RDONLY | os.O_NOFOLLOW, parent)
        fd = self._open_old(parent)
        try:
            _set_mode(fd, self.mode)
            overwrite(fd, self.fd)
            if durably:
                os.fsync(fd)
            if self._modified is not None:
                try:
                    os.utime(fd, ns=(self._modified, self._modified))
                except PermissionError:
                    pass  # only its owner may
        finally:
            os.close(fd)


def _attributes(file: str | int) -> list[str]:
    if not hasattr(os, "listxattr"):
        return []
    try:
        names = os.listxattr(file) if isinstance(file, int) else os.listxattr(file, follow_symlinks=False)
    except OSError:
        return []  # the file system or the sandbox has none
    return [name for name in names if name.startswith(_KEPT_ATTRIBUTES)]


def _set_mode(fd: int, mode: int) -> None:
    try:
        if stat.S_IMODE(os.fstat(fd).st_mode) != mode:
            os.fchmod(fd, mode)
    except PermissionError:
        pass  # it is another's, or the file system has no modes
