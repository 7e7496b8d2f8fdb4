"""Directory trees as a stream of frames, in bounded memory. The host uses this too, on hostile trees.

So both directions go by directory descriptor and follow no link, not even on the way to the top, which
is an absolute path. An entry is a MESSAGE frame, parents first; a file's content follows as DATA frames
and an END. A CLOSE frame ends the tree. `unpacking` writes it out again.
"""

from __future__ import annotations

import errno
import os
import stat

from . import frames, lock_keeping, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Generator, Iterator
    from typing import Literal

    from .messages import TreeEntry

MAX_DEPTH = 200
HIDDEN = "Hidden by the `exclude` of its mount"
# All that an excluded file of a live mount holds. As a comment, it leaves most settings files readable.
HIDDEN_NOTICE = "# This file is hidden from the sandbox by the `exclude` of its mount.\n"
# To open what may be anything by now, before `fstat` tells. Windows has none of these flags.
READ_ANY_KIND = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_NOCTTY"))

_LONGEST_RUN = 32
_KINDS: dict[int, Literal["file", "directory", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
}


def kind_of(status: os.stat_result) -> Literal["file", "directory", "link", "other"]:
    return _KINDS.get(stat.S_IFMT(status.st_mode), "other")


def enter(name: str, parent: int | None) -> int:
    """A descriptor to look up names in. Without O_PATH, gVisor follows a link here despite O_NOFOLLOW."""
    return os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def open_to_list(name: str, parent: int) -> int:
    directory = enter(name, parent)
    try:
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        os.close(directory)


def reach(directory: str, *, create: bool = False) -> int:
    """A descriptor to look up names in, for an absolute path with no link in it."""
    fd = enter("/", None)
    try:
        for name in filter(None, directory.split("/")):
            child = enter_or_make(name, fd) if create else enter(name, fd)
            os.close(fd)
            fd = child
    except OSError as error:
        os.close(fd)
        raise OSError(error.errno, error.strerror, directory) from None
    return fd


def enter_or_make(name: str, parent: int) -> int:
    try:
        return enter(name, parent)
    except FileNotFoundError:
        pass
    try:
        os.mkdir(name, 0o777, dir_fd=parent)
    except FileExistsError:
        pass
    return enter(name, parent)


def open_top(top: str) -> int:
    """Open a regular file or a directory for reading. Close a file with `lock_keeping.close`."""
    directory, name = os.path.split(top)
    parent = reach(directory)
    try:
        if stat.S_ISDIR(os.stat(name or ".", dir_fd=parent, follow_symlinks=False).st_mode):
            return open_to_list(name or ".", parent)
        return open_to_read(name, parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, top) from None
    finally:
        os.close(parent)


def listing(directory: int) -> list[tuple[str, bool]]:
    """Each name in order, and whether it is a regular file's. Most file systems tell that with no `stat`."""
    with os.scandir(directory) as entries:
        return sorted([(entry.name, entry.is_file(follow_symlinks=False)) for entry in entries])


def walk(
    directory: int, skipped: Container[str] = (), parents: tuple[str, ...] = (), *, lenient: bool = False
) -> Iterator[tuple[int, tuple[str, ...], os.stat_result]]:
    """Yield (parent descriptor, names from the top, status). `lenient` passes over what cannot be read."""
    if len(parents) >= MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"nested more than {MAX_DEPTH} deep", "/".join(parents))
    for name in sorted(os.listdir(directory)):
        names = (*parents, name)
        if "/".join(names) in skipped:
            continue
        try:
            status = os.stat(name, dir_fd=directory, follow_symlinks=False)
            yield directory, names, status
            if stat.S_ISDIR(status.st_mode):
                child = open_to_list(name, directory)
                try:
                    yield from walk(child, skipped, names, lenient=lenient)
                finally:
                    os.close(child)
        except FileNotFoundError:
            continue  # deleted since it was listed
        except OSError as error:
            if not lenient:
                raise (
                    OSError(error.errno, error.strerror, "/".join(names)) if error.filename == name else error
                ) from None


class Opened:
    """Meanwhile the owner has the `rights` to a file, which it may have denied itself. Only for the guest."""

    def __init__(self, parent: int, name: str, status: os.stat_result, rights: int) -> None:
        self._parent, self._name, self._rights = parent, name, rights
        self._mode = stat.S_IMODE(status.st_mode)
        self._is_shut = bool(~self._mode & rights and os.geteuid() and status.st_uid == os.geteuid())

    def __enter__(self) -> None:
        if self._is_shut:
            os.chmod(self._name, self._mode | self._rights, dir_fd=self._parent)

    def __exit__(self, *exception: object) -> None:
        if self._is_shut:
            os.chmod(self._name, self._mode, dir_fd=self._parent)


class Closer:
    """Closes each run of descriptors in one system call, since gVisor's are dear. Call `flush` last."""

    def __init__(self) -> None:
        self._first = self._next = 0

    def add(self, fd: int) -> None:
        if fd != self._next:
            self.flush()
            self._first = fd
        self._next = fd + 1
        if self._next - self._first == _LONGEST_RUN:
            self.flush()

    def flush(self) -> None:
        first, self._first = self._first, self._next
        if first < self._next:
            os.closerange(first, self._next)


def open_regular(path: str, flags: int, directory: int | None = None) -> int:
    """Open a regular file. Anything else is an error, and a FIFO does not block."""
    return open_with_status(path, flags, directory)[0]


def open_with_status(path: str, flags: int, directory: int | None = None) -> tuple[int, os.stat_result]:
    try:
        fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666, dir_fd=directory)
    except OSError as error:
        if error.errno == errno.ENXIO:  # a socket, or a FIFO without a reader
            raise OSError(errno.EINVAL, "Not a regular file", path) from None
        raise
    kind = kind_of(status := os.fstat(fd))
    if kind == "file":
        return fd, status
    os.close(fd)
    if kind == "directory":
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    raise OSError(errno.EINVAL, "Not a regular file", path)


def open_to_read(name: str, parent: int | None) -> int:
    """A regular file that is no link, and may be the caller's. Close it with `lock_keeping.close`."""
    fd = lock_keeping.take_back(name, parent)
    return fd if fd >= 0 else open_regular(name, os.O_RDONLY | os.O_NOFOLLOW, parent)


def is_notice(fd: int, status: os.stat_result) -> bool:
    """Whether it stands in for a hidden file, perhaps moved or copied. It must never replace the real one."""
    return status.st_size == len(HIDDEN_NOTICE) and os.pread(fd, status.st_size, 0) == HIDDEN_NOTICE.encode()


def pack(top: str, skipped: Container[str] = (), drafts: str = "/") -> Generator[bytes, None, None]:
    """The frames for the file or tree at `top`. `drafts` begins the names of the receiver's own files."""
    fd = open_top(top)
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode):
        try:
            yield _entry((), status)
            groups: dict[tuple[int, int], int] = {}
            for parent, names, status in walk(fd, skipped):
                if not names[-1].startswith(drafts):
                    yield from _pack_member(parent, names, status, groups)
        finally:
            os.close(fd)
    else:
        yield from _pack_file(fd, (), status)
    yield frames.pack(frames.CLOSE)


def _pack_member(
    parent: int, names: tuple[str, ...], status: os.stat_result, groups: dict[tuple[int, int], int]
) -> Iterator[bytes]:
    kind = kind_of(status)
    try:
        if kind == "file":
            identity = status.st_dev, status.st_ino
            group = groups.setdefault(identity, len(groups) + 1) if status.st_nlink > 1 else 0
            fd = open_to_read(names[-1], parent)
            if is_notice(fd, status):
                os.close(fd)
            else:
                yield from _pack_file(fd, names, status, group)
        else:
            yield _entry(names, status, os.readlink(names[-1], dir_fd=parent) if kind == "link" else "")
    except OSError as error:
        raise OSError(error.errno, error.strerror, "/".join(names)) from None


def _pack_file(fd: int, names: tuple[str, ...], status: os.stat_result, group: int = 0) -> Iterator[bytes]:
    try:
        yield _entry(names, status, group=group)
        for chunk in iter(lambda: os.read(fd, frames.MAX_DATA), b""):
            yield frames.pack(frames.DATA, payload=chunk)
        yield frames.pack(frames.END)
    finally:
        lock_keeping.close(fd)


def _entry(names: tuple[str, ...], status: os.stat_result, target: str = "", group: int = 0) -> bytes:
    entry: TreeEntry = {
        "names": names,
        "kind": kind_of(status),
        "mode": status.st_mode,
        "modified": status.st_mtime_ns,
        "target": target,
        "group": group,
    }
    return frames.pack(frames.MESSAGE, payload=plain.encode(entry))


def is_name(text: str) -> bool:
    """Whether it can only mean an entry of a directory."""
    return is_path(text) and "/" not in text and text not in (".", "..")


def is_path(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False
