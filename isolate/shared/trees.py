"""Directory trees as a stream of frames, in bounded memory. The host uses this too, on hostile trees.

So both directions go by directory descriptor and follow no link, not even on the way to the top, which
is an absolute path. An entry is a MESSAGE frame, parents first; a file's content follows as DATA frames
and an END. A CLOSE frame ends the tree.
"""

from __future__ import annotations

import errno
import os
import stat

from . import Violation, frames, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Generator, Iterator
    from typing import Any, Literal

    from .messages import TreeEntry

MAX_DEPTH = 200

_KINDS: dict[int, Literal["file", "directory", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
}


def kind_of(status: os.stat_result) -> Literal["file", "directory", "link", "other"]:
    return _KINDS.get(stat.S_IFMT(status.st_mode), "other")


def _enter(name: str, parent: int | None) -> int:
    """A descriptor to look up names in. Without O_PATH, gVisor follows a link here despite O_NOFOLLOW."""
    return os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def open_to_list(name: str, parent: int) -> int:
    directory = _enter(name, parent)
    try:
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        os.close(directory)


def reach(directory: str, *, create: bool = False) -> int:
    """A descriptor to look up names in, for an absolute path with no link in it."""
    fd = _enter("/", None)
    try:
        for name in filter(None, directory.split("/")):
            try:
                child = _enter(name, fd)
            except FileNotFoundError:
                if not create:
                    raise
                _make_directory(name, 0o777, fd)
                child = _enter(name, fd)
            os.close(fd)
            fd = child
    except OSError as error:
        os.close(fd)
        raise OSError(error.errno, error.strerror, directory) from None
    return fd


def _make_directory(name: str, mode: int, parent: int) -> None:
    try:
        os.mkdir(name, mode, dir_fd=parent)
    except FileExistsError:
        pass


def open_top(top: str) -> int:
    """Open a regular file or a directory for reading."""
    directory, name = os.path.split(top)
    parent = reach(directory)
    try:
        if stat.S_ISDIR(os.stat(name or ".", dir_fd=parent, follow_symlinks=False).st_mode):
            return open_to_list(name or ".", parent)
        return open_regular(name, os.O_RDONLY | os.O_NOFOLLOW, parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, top) from None
    finally:
        os.close(parent)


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


def fingerprints(top: str, skipped: Container[str] = ()) -> dict[str, tuple[int, ...]]:
    """Each file and link beneath `top`, with what shows a change to it. The key "" is `top` itself."""

    def fingerprint(status: os.stat_result) -> tuple[int, ...]:
        return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    try:
        fd = open_top(top)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL):
            return {}
        raise
    try:
        if kind_of(os.fstat(fd)) == "file":
            return {"": fingerprint(os.fstat(fd))}
        entries = walk(fd, skipped, lenient=True)
        return {
            "/".join(n): fingerprint(status) for _, n, status in entries if kind_of(status) != "directory"
        }
    finally:
        os.close(fd)


def open_regular(path: str, flags: int, directory: int | None = None) -> int:
    """Open a regular file. Anything else is an error, and a FIFO does not block."""
    try:
        fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666, dir_fd=directory)
    except OSError as error:
        if error.errno == errno.ENXIO:  # a socket, or a FIFO without a reader
            raise OSError(errno.EINVAL, "Not a regular file", path) from None
        raise
    kind = kind_of(os.fstat(fd))
    if kind == "file":
        return fd
    os.close(fd)
    if kind == "directory":
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    raise OSError(errno.EINVAL, "Not a regular file", path)


def pack(top: str, skipped: Container[str] = ()) -> Generator[bytes, None, None]:
    """The frames for the file or tree at `top`."""
    fd = open_top(top)
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode):
        try:
            yield _entry((), status)
            for parent, names, status in walk(fd, skipped):
                yield from _pack_member(parent, names, status)
        finally:
            os.close(fd)
    else:
        yield from _pack_file(fd, (), status)
    yield frames.pack(frames.CLOSE)


def _pack_member(parent: int, names: tuple[str, ...], status: os.stat_result) -> Iterator[bytes]:
    kind = kind_of(status)
    try:
        if kind == "file":
            yield from _pack_file(open_regular(names[-1], os.O_RDONLY | os.O_NOFOLLOW, parent), names, status)
        else:
            yield _entry(names, status, os.readlink(names[-1], dir_fd=parent) if kind == "link" else "")
    except OSError as error:
        raise OSError(error.errno, error.strerror, "/".join(names)) from None


def _pack_file(fd: int, names: tuple[str, ...], status: os.stat_result) -> Iterator[bytes]:
    try:
        yield _entry(names, status)
        for chunk in iter(lambda: os.read(fd, frames.MAX_DATA), b""):
            yield frames.pack(frames.DATA, payload=chunk)
        yield frames.pack(frames.END)
    finally:
        os.close(fd)


def _entry(names: tuple[str, ...], status: os.stat_result, target: str = "") -> bytes:
    entry: TreeEntry = {
        "names": names,
        "kind": kind_of(status),
        "mode": status.st_mode,
        "modified": status.st_mtime_ns,
        "target": target,
    }
    return frames.pack(frames.MESSAGE, payload=plain.encode(entry))


def _checked_entry(record: dict[str, Any]) -> TreeEntry:
    return {
        "names": plain.field(record, "names", tuple),
        "kind": plain.field(record, "kind", str),
        "mode": plain.field(record, "mode", int),
        "modified": plain.field(record, "modified", int),
        "target": plain.field(record, "target", str),
    }


def open_unnamed(mode: int, parent: int) -> int:
    """A file that vanishes if its writer is killed, until `give_name`. It is -1 where there is none."""
    try:
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=parent)
    except OSError:
        pass
    return -1


def give_name(file: int, name: str, parent: int) -> None:
    os.link(f"/proc/self/fd/{file}", name, dst_dir_fd=parent)


class Unpacker:
    """Writes a packed tree to `top`, merging it with what is there. Each file appears whole or not at all.

    Special files, and links that `allows_link` refuses, are left out and named in `left_out`.
    """

    def __init__(
        self,
        top: str,
        allows_link: Callable[[int, str], bool],
        max_entries: int = 2**63,
        max_bytes: int = 2**63,
        *,
        on_host: bool = False,
    ) -> None:
        self._on_host = on_host
        self._is_named = False
        self.complete = False
        self.left_out: list[str] = []
        self._top = top
        self._allows_link = allows_link
        self._entries_left = max_entries
        self._bytes_left = max_bytes
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._started = False
        self._directories: list[int] = []
        self._names: tuple[str, ...] = ()
        self._draft_name = f".isolate-{os.urandom(8).hex()}"
        self._file = -1
        self._file_name = ""
        self._modified = 0

    def feed(self, data: bytes) -> None:
        for kind, _, _, payload in self._decoder.feed(data):
            if self.complete or (kind in (frames.DATA, frames.END)) != (self._file >= 0):
                raise Violation("a tree's frames are out of order")
            if kind == frames.DATA:
                self._bytes_left -= len(payload)
                if self._bytes_left < 0:
                    raise OSError(errno.EFBIG, "Larger than max_bytes", self._top)
                while payload:
                    payload = payload[os.write(self._file, payload) :]
            elif kind == frames.END:
                os.utime(self._file, ns=(self._modified, self._modified))
                if not self._is_named:
                    give_name(self._file, self._draft_name, self._directories[-1])
                    self._is_named = True
                self._publish(self._file_name)
                os.close(self._file)
                self._file = -1
            elif kind == frames.MESSAGE:
                self._add(_checked_entry(plain.decode_record(payload)))
            elif kind == frames.CLOSE and self._started:
                self.complete = True
            else:
                raise Violation("a tree's frames are out of order")

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
            if self._is_named:
                os.unlink(self._draft_name, dir_fd=self._directories[-1])
            self._file = -1
        while self._directories:
            os.close(self._directories.pop())

    def _add(self, entry: TreeEntry) -> None:
        names, kind = entry["names"], entry["kind"]
        mode = entry["mode"] & 0o777
        self._modified = max(-(2**63), min(entry["modified"], 2**63 - 1))
        self._entries_left -= 1
        if self._entries_left < 0:
            raise OSError(errno.EFBIG, "The tree has too many entries", self._top)
        if not self._started:
            self._started = True
            self._add_top(names, kind, mode)
            return
        self._enter_parent(names)
        name, target = names[-1], entry["target"]
        if kind == "directory":
            _make_directory(name, mode | 0o700, self._directories[-1])
            self._directories.append(_enter(name, self._directories[-1]))
            self._names = names
        elif kind == "file":
            self._begin_file(name, mode)
        elif kind == "link" and is_path(target) and self._allows_link(len(names) - 1, target):
            os.symlink(target, self._draft_name, dir_fd=self._directories[-1])
            try:
                self._publish(name)
            except OSError:
                os.unlink(self._draft_name, dir_fd=self._directories[-1])
                raise
        elif len(self.left_out) < 100:
            self.left_out.append("/".join(names))

    def _add_top(self, names: tuple[str, ...], kind: str, mode: int) -> None:
        if names or kind not in ("file", "directory"):
            raise Violation("a tree does not begin with its top")
        directory, name = (self._top, "") if kind == "directory" else os.path.split(self._top)
        self._directories.append(reach(directory, create=True))
        if kind == "file":
            self._begin_file(name, mode)
            self._entries_left = 0  # its directory is not part of the destination

    def _enter_parent(self, names: tuple[Any, ...]) -> None:
        name = names[-1] if 0 < len(names) <= MAX_DEPTH else None
        if type(name) is not str or not is_name(name):
            raise Violation("a tree names an entry outside itself")
        if names[:-1] != self._names[: len(names) - 1]:
            raise Violation("a tree names an entry before its directory")
        self._names = names[:-1]
        while len(self._directories) > len(names):
            os.close(self._directories.pop())

    def _begin_file(self, name: str, mode: int) -> None:
        self._file = open_unnamed(mode, self._directories[-1]) if self._on_host else -1
        self._is_named = self._file < 0
        if self._is_named:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.open(self._draft_name, flags, mode, dir_fd=self._directories[-1])
        self._file_name = name

    def _publish(self, name: str) -> None:
        parent = self._directories[-1]
        try:
            os.rename(self._draft_name, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError as error:
            raise OSError(error.errno, error.strerror, name) from None


def is_name(text: str) -> bool:
    """Whether it can only mean an entry of a directory."""
    return is_path(text) and "/" not in text and text not in (".", "..")


def is_path(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False
