"""Trees and snapshots on a client that is not Linux, where files can be reached only by their paths.

No sandbox shares such a machine, so nothing changes a directory behind our back. No link is ever made or
followed, and a name that means something else there, as `..\\x` or `NUL` does on Windows, is left out.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Generator, Iterator

from ...session.files.mounted import MAX_ENTRIES
from ...shared import Violation, frames, plain, trees, unpacking
from ...shared.messages import TreeEntry

_IS_WINDOWS = sys.platform == "win32"
_RESERVED = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)', re.IGNORECASE
)
_MOST_NAMED = 100


def _is_link(status: os.stat_result) -> bool:
    """A junction leads elsewhere too, but passes for a directory."""
    return stat.S_ISLNK(status.st_mode) or bool(getattr(status, "st_reparse_tag", 0) & 0x20000000)


def _is_name(name: object) -> bool:
    return type(name) is str and trees.is_name(name)


def pack(top: str) -> Generator[bytes, None, None]:
    """What `trees.pack` gives."""
    yield from _pack(top, ())
    yield frames.pack(frames.CLOSE)


def _pack(path: str, names: tuple[str, ...]) -> Iterator[bytes]:
    if len(names) > trees.MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"nested more than {trees.MAX_DEPTH} deep", path)
    status = os.lstat(path)
    kind = "link" if _is_link(status) else trees.kind_of(status)
    if not names and kind == "other":
        raise OSError(errno.EINVAL, "Not a regular file", path)
    entry = {
        "names": names,
        "kind": kind,
        # Windows calls every file writable by all.
        "mode": status.st_mode & ~0o022 if _IS_WINDOWS else status.st_mode,
        "modified": status.st_mtime_ns,
        "target": os.readlink(path).replace(os.sep, "/") if kind == "link" else "",
    }
    yield frames.pack(frames.MESSAGE, payload=plain.encode(entry))
    if kind == "file":
        with open(path, "rb") as file:
            while data := file.read(frames.MAX_DATA):
                yield frames.pack(frames.DATA, payload=data)
        yield frames.pack(frames.END)
    elif kind == "directory":
        for name in sorted(os.listdir(path)):
            yield from _pack(os.path.join(path, name), (*names, name))


class Unpacker:
    """As `unpacking.Unpacker`. The tree is written beside its place, and moved there at the end."""

    prefix = "/"

    def __init__(self, source: str, target: str, file_target: str, max_bytes: int) -> None:
        self.complete = False
        self.left_out: list[str] = []
        self.left_alone: list[str] = []
        self._target, self._file_target, self._bytes_left = target, file_target, max_bytes
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._entries_left = MAX_ENTRIES
        self._draft = self._path = ""
        # Each directory so far, and whether it was made.
        self._directories: dict[tuple[str, ...], bool] = {}
        self._modified = 0
        self._in_file, self._fd = False, -1

    def feed(self, data: bytes) -> None:
        for kind, _, _, payload in self._decoder.feed(data):
            if self.complete or (kind in (frames.DATA, frames.END)) != self._in_file:
                raise Violation("a tree's frames are out of order")
            if kind == frames.DATA:
                self._write(payload)
            elif kind == frames.END:
                self._end_file()
            elif kind == frames.MESSAGE:
                self._add(unpacking.checked_entry(plain.decode_record(payload)))
            elif kind == frames.CLOSE and self._draft:
                self.complete = True
            else:
                raise Violation("a tree's frames are out of order")

    def _write(self, data: bytes) -> None:
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise OSError(errno.EFBIG, "Larger than max_bytes", self._target)
        while data and self._fd >= 0:
            data = data[os.write(self._fd, data) :]

    def _end_file(self) -> None:
        self._in_file, fd, self._fd = False, self._fd, -1
        if fd >= 0:
            os.close(fd)
            with contextlib.suppress(OSError, OverflowError):  # a time that this system cannot hold
                os.utime(self._path, ns=(self._modified, self._modified))

    def _add(self, entry: TreeEntry) -> None:
        names, kind = entry["names"], entry["kind"]
        self._entries_left -= 1
        if self._entries_left < 0:
            raise OSError(errno.EFBIG, "The tree has too many entries", self._target)
        if not self._draft:
            self._begin(names, kind)
        elif not 0 < len(names) <= trees.MAX_DEPTH or not all(map(_is_name, names)):
            raise Violation("a tree names an entry outside itself")
        elif names[:-1] not in self._directories:
            raise Violation("a tree names an entry before its directory")
        self._in_file, self._modified = kind == "file", entry["modified"]
        has_parent = not names or self._directories[names[:-1]]
        is_made = has_parent and self._make(names, kind, entry["mode"])
        if kind == "directory":
            self._directories[names] = is_made
        if has_parent and not is_made and len(self.left_out) < _MOST_NAMED:
            self.left_out.append("/".join(names))

    def _begin(self, names: tuple[str, ...], kind: str) -> None:
        if names or kind not in ("file", "directory"):
            raise Violation("a tree does not begin with its top")
        self._target = self._file_target if kind == "file" else self._target
        beside = self._target
        while not os.path.isdir(beside) and os.path.dirname(beside) != beside:
            beside = os.path.dirname(beside)
        # Not `mkdtemp`: on Windows its files would stay private to this user once they are moved.
        draft = os.path.join(beside, f".isolate-{os.urandom(8).hex()}")
        os.mkdir(draft)
        self._draft = draft

    def _make(self, names: tuple[str, ...], kind: str, mode: int) -> bool:
        if kind not in ("file", "directory") or (_IS_WINDOWS and names and _RESERVED.search(names[-1])):
            return False
        self._path = os.path.join(self._draft, "top", *names)
        try:
            if kind == "directory":
                os.mkdir(self._path)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
                self._fd = os.open(self._path, flags, mode & 0o777 | 0o600)
        except FileExistsError:
            return False  # it differs from an earlier one only by case
        return True

    def finish(self) -> None:
        moves = list(_moves(os.path.join(self._draft, "top"), self._target))
        os.makedirs(os.path.dirname(self._target), exist_ok=True)
        for draft, target in moves:
            os.replace(draft, target)

    def close(self) -> None:
        self._end_file()
        if self._draft:
            shutil.rmtree(self._draft)


def _moves(draft: str, target: str) -> Iterator[tuple[str, str]]:
    """Every clash is found before anything is moved."""
    try:
        old = os.lstat(target)
    except FileNotFoundError:
        yield draft, target
        return
    is_directory = stat.S_ISDIR(old.st_mode) and not _is_link(old)
    if os.path.isdir(draft) != is_directory:
        code = errno.EISDIR if is_directory else errno.ENOTDIR
        raise OSError(code, os.strerror(code), target)
    if is_directory:
        for name in os.listdir(draft):
            yield from _moves(os.path.join(draft, name), os.path.join(target, name))
        return
    if stat.S_ISREG(old.st_mode) and not _IS_WINDOWS:
        os.chmod(draft, unpacking.replacing_mode(old.st_mode, os.stat(draft).st_mode))
    yield draft, target


class AtomicFile:
    """As `host.atomic_file.AtomicFile`."""

    def __init__(self, path: str) -> None:
        fd, self._draft = tempfile.mkstemp(prefix=".isolate-", dir=os.path.dirname(path))
        self.file, self._path = open(fd, "wb"), path  # noqa: SIM115

    def publish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        os.replace(self._draft, self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._draft)
