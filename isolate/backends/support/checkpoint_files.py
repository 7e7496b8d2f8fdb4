"""The files of one checkpoint: private, unchanging, and gone once nothing needs them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from ...errors import BackendUnavailableError
from ...host.locks import locked
from ...host.paths import cache_directory
from ...linux.sparse import pieces_with_data
from ...plan.layout import Bind

_PIECE = 256 * 1024


class CheckpointFiles:
    """A directory in the cache. If its owner is killed, the next one to be made removes it."""

    def __init__(self) -> None:
        parent = cache_directory() / "checkpoints"
        parent.mkdir(exist_ok=True)
        with locked(parent):
            _sweep(parent)
            self._path = Path(os.path.realpath(tempfile.mkdtemp(dir=parent)))
            lock = os.open(self._path, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
        self._stamps: dict[str, tuple[int, ...]] = {}
        self.discard: Callable[[], object] = weakref.finalize(self, _remove, self._path, lock, os.getpid())

    @contextlib.contextmanager
    def being_filled(self) -> Iterator[Self]:
        """A failure discards it at once, though the traceback holds on to it."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.discard)
            yield self
            on_failure.pop_all()

    @contextlib.contextmanager
    def inbox(self) -> Iterator[int]:
        """A directory for a runtime to write to, whatever its id. `keep` what is wanted from it."""
        path = self._path / "inbox"
        path.mkdir()
        path.chmod(0o777)
        fd = os.open(path, os.O_RDONLY)
        try:
            yield fd
        finally:
            os.close(fd)
            shutil.rmtree(path)

    def keep(self, name: str, directory: int, largest: int | None = None, *, under: str = "") -> None:
        """Take a copy, since the runtime that wrote the file could still change it."""
        kept = under or name
        source = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        try:
            status = os.fstat(source)
            if not stat.S_ISREG(status.st_mode) or status.st_size > (largest or status.st_size):
                raise OSError(errno.EINVAL, "Not a plain file of the expected size", name)
            with open(self._path / kept, "xb") as target:
                copy_sparsely(source, target.fileno(), status.st_size)
                os.fchmod(target.fileno(), 0o444)  # for the runtime's own id; the directory keeps others out
        finally:
            os.close(source)
        self._stamps[kept] = _stamp(self._path / kept)

    def export(self, directory: Path) -> None:
        """This ends its own use: a new link changes the files' stamps."""
        for name, bind in self.binds().items():
            _link_or_copy(Path(bind.source), directory / name)

    @classmethod
    def imported(cls, directory: Path) -> Self:
        with cls().being_filled() as files:
            for path in directory.iterdir():
                _link_or_copy(path, files._path / path.name)
                files._stamps[path.name] = _stamp(files._path / path.name)
        return files

    @property
    def is_intact(self) -> bool:
        try:
            return all(_stamp(self._path / name) == stamp for name, stamp in self._stamps.items())
        except FileNotFoundError:
            return False

    def binds(self) -> dict[str, Bind]:
        """Each file by its name, to be mounted under that name."""
        if not self.is_intact:
            raise BackendUnavailableError(
                f"The checkpoint in {self._path} has been changed or removed.",
                "Leave the cache alone while sandboxes are open, and try again.",
            )
        return {name: Bind(name, str(self._path / name), is_directory=False) for name in self._stamps}


def copy_sparsely(source: int, target: int, size: int) -> None:
    """Most of a guest's memory and disk is zeros, which take no room in the copy."""
    os.ftruncate(target, size)
    for at, piece in pieces_with_data(source, size, _PIECE):
        done = 0
        while done < len(piece):
            done += os.pwrite(target, piece[done:], at + done)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        with source.open("rb") as old, target.open("xb") as new:
            copy_sparsely(old.fileno(), new.fileno(), os.fstat(old.fileno()).st_size)
        target.chmod(0o444)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _sweep(parent: Path) -> None:
    for path in parent.iterdir():
        with contextlib.suppress(OSError), locked(path, wait=False):
            shutil.rmtree(path)


def _remove(path: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)
