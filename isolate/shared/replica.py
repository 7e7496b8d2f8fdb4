"""One side of a synchronised mount. The host runs this too, on what a hostile guest sends.

Everything goes by directory descriptor and follows no link. Each change names the stamp that it expects to
replace, so what was written in the meantime is never lost. Paths are relative to the top, which is "".
"""

from __future__ import annotations

import errno
import os
import stat
import time

from . import Violation, drafts, frames, lock_keeping, plain, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Container, Generator, Iterable, Iterator, Mapping
    from typing import Any

    from .messages import MirroredFile, Stamp

# The kind of a directory that cannot be listed, so that its files are not taken for deleted.
CLOSED = "closed"

_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 20_000_000


def stamp_of(status: os.stat_result) -> Stamp:
    kind, mode = trees.kind_of(status), status.st_mode & 0o777
    if kind == "directory":
        return kind, mode, 0, 0, 0, 0
    return kind, mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def checked_stamp(stamp: Any) -> Stamp:
    types = tuple(map(type, stamp)) if type(stamp) is tuple else ()
    if types != (str, int, int, int, int, int) or stamp[0] not in ("file", "directory", "link", CLOSED):
        raise Violation("a file's stamp is malformed")
    if not 0 <= stamp[1] <= 0o777 or stamp[2] < 0:
        raise Violation("a file's stamp is out of range")
    return stamp  # type: ignore[no-any-return]


def _checked_file(record: dict[str, Any]) -> MirroredFile:
    path = plain.field(record, "path", str)
    if "failure" in record:
        return {"path": path, "failure": plain.field(record, "failure", str)}
    stamp, target = checked_stamp(record.get("stamp")), plain.field(record, "target", str)
    return {"path": path, "stamp": stamp, "target": target, "stranger": bool(record.get("stranger"))}


class Replica:
    """The file or tree at `top`, beneath the directory `base`."""

    def __init__(self, base: int, top: str) -> None:
        self._base = base
        self._top = top.strip("/")
        self._held: tuple[str, int] | None = None

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._held:
            os.close(self._held[1])
            self._held = None

    def locate(self, path: str) -> tuple[int, str]:
        """The directory that holds `path`, open until the next call, and its name there."""
        directory, _, name = (f"{self._top}/{path}" if path else self._top).rpartition("/")
        if not self._held or self._held[0] != directory:
            fd = os.dup(self._base)
            for step in filter(None, directory.split("/")):
                parent = fd
                try:
                    fd = os.open(step, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                finally:
                    os.close(parent)
            self.__exit__()
            self._held = directory, fd
        return self._held[1], name

    def status(self, path: str) -> os.stat_result:
        parent, name = self.locate(path)
        return os.stat(name, dir_fd=parent, follow_symlinks=False)

    def expect(self, path: str, expected: Stamp | None) -> os.stat_result | None:
        try:
            status = self.status(path)
        except FileNotFoundError:
            status = None
        if (status and stamp_of(status)) != expected:
            raise OSError(errno.EBUSY, "Something else has taken its place")
        return status

    def survey(self, skipped: Container[str]) -> dict[str, Stamp]:
        """Every file, directory and link, parents first."""
        found = {"": stamp_of(self.status(""))}
        if found[""][0] == "directory":
            _survey(*self.locate(""), "", skipped, found)
        # A second write within one tick of the clock could leave the same stamp, so let the tick pass.
        newest = max(stamp[4] for stamp in found.values())
        while 0 <= newest - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < _LONGEST_TICK_NS:
            time.sleep(0.001)
        return found

    def digests(self, paths: Iterable[str]) -> dict[str, bytes]:
        """Of each file's content or link's target, as far as they can be read."""
        import hashlib

        found = {}
        for path in paths:
            digest = hashlib.sha256()
            try:
                entry, content = self._read(path)
                digest.update(os.fsencode(entry["target"]))
                for chunk in content:
                    digest.update(chunk)
            except OSError:
                continue
            found[path] = digest.digest()
        return found

    def remove(self, expected: Mapping[str, Stamp]) -> dict[str, str]:
        """Remove files, links and emptied directories. Return why each of the rest is still there."""
        failures = {}
        for path in sorted(expected, reverse=True):
            try:
                self.expect(path, expected[path])
                parent, name = self.locate(path)
                (os.rmdir if expected[path][0] == "directory" else os.unlink)(name, dir_fd=parent)
            except OSError as error:
                failures[path] = str(error.strerror)
        return failures

    def pack(self, paths: Iterable[str]) -> Generator[bytes, None, None]:
        """For each path a MESSAGE frame, its content as DATA frames, and an END."""
        owner = self.status("").st_uid
        for path in paths:
            try:
                entry, content = self._read(path, owner)
            except FileNotFoundError:
                continue  # the next survey will tell
            except OSError as error:
                entry, content = {"path": path, "failure": str(error.strerror)}, iter(())
            yield frames.pack(frames.MESSAGE, payload=plain.encode(entry))
            for chunk in content:
                yield frames.pack(frames.DATA, payload=chunk)
            yield frames.pack(frames.END)

    def _read(self, path: str, owner: int = -1) -> tuple[MirroredFile, Iterator[bytes]]:
        status, (parent, name) = self.status(path), self.locate(path)
        kind, target, content = trees.kind_of(status), "", iter(())  # type: str, str, Iterator[bytes]
        if kind == "link":
            target = os.readlink(name, dir_fd=parent)
        elif kind != "directory":
            fd = trees.open_to_read(name, parent)
            status = os.fstat(fd)
            content = _content(fd, status.st_size)
            next(content)
        return {
            "path": path,
            "stamp": stamp_of(status),
            "target": target,
            "stranger": status.st_uid != owner,
        }, content


def _content(fd: int, size: int) -> Iterator[bytes]:
    """No more than the stamp says, for a file may grow without end. The first item only arms the closing."""
    try:
        yield b""
        while size > 0 and (chunk := os.read(fd, min(size, frames.MAX_DATA))):
            size -= len(chunk)
            yield chunk
    finally:
        lock_keeping.close(fd)


def _survey(parent: int, name: str, path: str, skipped: Container[str], found: dict[str, Stamp]) -> None:
    fd = -1
    try:
        if path.count("/") + 1 >= trees.MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, "Nested too deep")
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        for child in sorted(os.listdir(fd)):
            inner = f"{path}/{child}" if path else child
            try:
                stamp = stamp_of(os.stat(child, dir_fd=fd, follow_symlinks=False))
            except FileNotFoundError:
                continue
            if stamp[0] != "other" and inner not in skipped:
                found[inner] = stamp
                if stamp[0] == "directory":
                    _survey(fd, child, inner, skipped, found)
    except OSError:
        found[path] = (CLOSED, 0, 0, 0, 0, 0)
    finally:
        if fd >= 0:
            os.close(fd)


class Receiver:
    """Writes what `Replica.pack` sent, as far as it was asked for.

    Args:
        wanted: For each of the sender's paths, the path here and the stamp that is expected there.
        directories: Those that may be written in, besides the ones that arrive. Being able to enter one is
            no proof: on a file system that ignores case, it could be a protected one under another spelling.
        stranger: When root receives, the owner of new files that the sender's own user did not make.
        spare: On the host, a directory for the draft of a mount of one file. Drafts then have no name, so
            that a killed caller leaves none.
    """

    def __init__(
        self,
        replica: Replica,
        wanted: Mapping[str, tuple[str, Stamp | None]],
        directories: Collection[str],
        max_bytes: int,
        stranger: int | None = None,
        *,
        spare: str | None = None,
    ) -> None:
        self.done: dict[str, tuple[Stamp, Stamp]] = {}  # the sender's stamp, and ours
        self.failures: dict[str, str] = {}
        self._replica = replica
        self._wanted = dict(wanted)
        self._directories = set(directories)
        self._room = max_bytes
        self._stranger = stranger
        self._decoder = frames.Decoder(frames.MAX_DATA)
        self._draft = drafts.new_prefix()
        self._entry: MirroredFile | None = None
        self._left = 0
        self._file = -1
        self._has_draft = self._is_unnamed = False
        self._spare = spare

    def feed(self, data: bytes) -> None:
        for kind, _, _, payload in self._decoder.feed(data):
            if kind == frames.MESSAGE and self._entry is None:
                self._announce(_checked_file(plain.decode_record(payload)))
                self._attempt(self._begin)
            elif kind == frames.DATA and self._entry and len(payload) <= self._left:
                self._left -= len(payload)
                self._attempt(self._write, payload)
            elif kind == frames.END and self._entry:
                self._attempt(self._finish)
                self.close()
            else:
                raise Violation("the frames of a mount's files are out of order")

    def close(self) -> None:
        self._entry = None
        self._drop_draft()

    def _announce(self, entry: MirroredFile) -> None:
        path = entry["path"]
        if path not in self._wanted:
            raise Violation("a mount's file was sent without being asked for")
        self._path, self._expected = self._wanted.pop(path)
        self._entry, self._left = entry, 0
        if "failure" in entry:
            self.failures[path] = entry["failure"][:200]
            return
        self._stamp, target = entry["stamp"], entry["target"]
        if self._stamp[0] == CLOSED or (self._stamp[0] == "link" and not trees.is_path(target)):
            raise Violation("a mount's file is malformed")
        self._left = self._stamp[2] if self._stamp[0] == "file" else 0

    def _attempt(self, step: Callable[..., None], *arguments: bytes) -> None:
        assert self._entry
        if self._entry["path"] not in self.failures:
            try:
                step(*arguments)
            except OSError as error:
                self.failures[self._entry["path"]] = str(error.strerror)
                self._drop_draft()

    def _begin(self) -> None:
        assert self._entry
        kind, path = self._stamp[0], self._path
        if path and path.rpartition("/")[0] not in self._directories:
            raise OSError(errno.ENOENT, "Its directory could not be made")
        if self._left > self._room:
            raise OSError(errno.EFBIG, "Larger than the sandbox's room for mounts")
        self._room -= self._left
        before = self._replica.expect(path, self._expected)
        if before and not path and trees.kind_of(before) != kind:
            raise OSError(errno.EBUSY, "A mount cannot change its kind")
        self._owner = self._owner_for(before, self._entry["stranger"])
        parent, name = self._replica.locate(path)
        if kind == "directory":
            if not before:
                os.mkdir(name, 0o700, dir_fd=parent)
            self._file = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        elif kind == "link":
            os.symlink(self._entry["target"], self._draft, dir_fd=parent)
            self._has_draft = True
        else:
            self._begin_file(parent)

    @property
    def _is_in_place(self) -> bool:
        """A mount of one file is a mount point, which can be written but not replaced."""
        return self._expected is not None and not self._path

    def _begin_file(self, parent: int) -> None:
        if self._spare:
            self._file = drafts.open_unnamed(0o600, parent)
            if self._file < 0 and self._is_in_place:
                self._file = drafts.open_unnamed(0o600, None, self._spare)
        self._is_unnamed = self._file >= 0
        if not self._is_unnamed:
            self._file = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            self._has_draft = True

    def _overwrite(self, parent: int, name: str) -> None:
        """From here on `_file` is the mount's own, and no draft."""
        self._replica.expect(self._path, self._expected)
        file = _open_in_place(parent, name)
        try:
            drafts.overwrite(file, self._file)
        finally:
            self._drop_draft()
            self._file = file

    def _owner_for(self, before: os.stat_result | None, by_stranger: bool) -> tuple[int, int] | None:
        if os.geteuid():
            return None
        if not before and by_stranger and self._stranger is not None:
            return self._stranger, self._stranger
        model = before or (self._replica.status("") if self._path else os.fstat(self._replica.locate("")[0]))
        return model.st_uid, model.st_gid

    def _write(self, data: bytes) -> None:
        drafts.write_all(self._file, data)

    def _finish(self) -> None:
        assert self._entry
        kind, mode, _, modified, _, _ = self._stamp
        parent, name = self._replica.locate(self._path)
        if kind == "file" and self._is_in_place:
            self._overwrite(parent, name)
        if kind == "link":
            if self._owner:
                os.chown(self._draft, *self._owner, dir_fd=parent, follow_symlinks=False)
        else:
            if self._owner:
                os.fchown(self._file, *self._owner)
            now = stat.S_IMODE(os.fstat(self._file).st_mode)
            # A directory stays open to us, and keeps the special bits that it has here.
            mode = mode | 0o700 | (now & ~0o777) if kind == "directory" else mode
            if mode != now:
                os.fchmod(self._file, mode)
        if kind == "file":
            os.utime(self._file, ns=(time.time_ns(), max(-(2**63), min(modified, 2**63 - 1))))
        if self._is_unnamed:
            drafts.give_name(self._file, self._draft, parent)
            self._has_draft = True
        if self._has_draft:
            self._replica.expect(self._path, self._expected)
            os.rename(self._draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            self._has_draft = False
        if kind == "directory":
            self._directories.add(self._path)
        status = self._replica.status(self._path) if kind == "link" else os.fstat(self._file)
        self.done[self._entry["path"]] = self._stamp, stamp_of(status)

    def _drop_draft(self) -> None:
        self._is_unnamed = False
        if self._file >= 0:
            os.close(self._file)
            self._file = -1
        if self._has_draft:
            self._has_draft = False
            try:
                os.unlink(self._draft, dir_fd=self._replica.locate(self._path)[0])
            except FileNotFoundError:
                pass


def _open_in_place(parent: int, name: str) -> int:
    fd = trees.open_regular(name, os.O_RDONLY | os.O_NOFOLLOW, parent)
    try:
        mode = os.fstat(fd).st_mode
        if mode & 0o6200 != 0o200:
            os.fchmod(fd, mode & 0o777 | 0o200)
        return os.open(f"/proc/self/fd/{fd}", os.O_WRONLY)
    finally:
        os.close(fd)
