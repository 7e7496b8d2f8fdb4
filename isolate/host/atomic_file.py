"""A private host file that appears whole, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat

from ..shared import trees


class AtomicFile:
    """`path` is absolute and has no link in it."""

    def __init__(self, path: str) -> None:
        directory, self._name = os.path.split(path)
        self._draft_name = f".isolate-{secrets.token_hex(8)}"
        with contextlib.ExitStack() as cleanup:
            self._directory = trees.open_top(directory)
            cleanup.callback(os.close, self._directory)
            with contextlib.suppress(FileNotFoundError):
                if not stat.S_ISREG(os.lstat(self._name or ".", dir_fd=self._directory).st_mode):
                    raise OSError(errno.EEXIST, "It exists, and is not a regular file", path)
            cleanup.callback(self._unlink)
            fd = trees.open_unnamed(0o600, self._directory)
            self._is_named = fd < 0
            if self._is_named:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                fd = os.open(self._draft_name, flags, 0o600, dir_fd=self._directory)
            self.file = open(fd, "wb")  # noqa: SIM115
            self._cleanup = cleanup.pop_all()

    def publish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        if not self._is_named:
            trees.give_name(self.file.fileno(), self._draft_name, self._directory)
        os.rename(self._draft_name, self._name, src_dir_fd=self._directory, dst_dir_fd=self._directory)
        with contextlib.suppress(OSError):  # not every file system syncs a directory
            os.fsync(self._directory)

    def close(self) -> None:
        with self._cleanup, contextlib.suppress(OSError):  # the last bytes of a failed draft
            self.file.close()

    def _unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._draft_name, dir_fd=self._directory)
