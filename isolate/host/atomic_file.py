"""A private host file that appears whole, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile

from ..shared import drafts, trees


class AtomicFile:
    """`path` is absolute and has no link in it. An older file's owner is kept."""

    def __init__(self, path: str) -> None:
        directory, name = os.path.split(path)
        self._draft = drafts.Draft(name, drafts.new_prefix())
        with contextlib.ExitStack() as cleanup:
            self._directory = trees.open_top(directory)
            cleanup.callback(os.close, self._directory)
            old = drafts.status_of(name or ".", self._directory)
            if old and not stat.S_ISREG(old.st_mode):
                raise OSError(errno.EEXIST, "It exists, and is not a regular file", path)
            cleanup.callback(self._draft.discard, self._directory)
            self._draft.begin(self._directory, old, 0o600, tempfile.gettempdir(), unnamed=True)
            self.file = open(self._draft.fd, "wb", closefd=False)  # noqa: SIM115
            self._cleanup = cleanup.pop_all()

    def publish(self) -> None:
        self.file.close()
        os.fsync(self._draft.fd)
        self._draft.seal(self._directory)
        self._draft.publish(self._directory, durably=True)
        with contextlib.suppress(OSError):  # not every file system syncs a directory
            os.fsync(self._directory)

    def close(self) -> None:
        with self._cleanup, contextlib.suppress(OSError):  # the last bytes of a failed draft
            self.file.close()
