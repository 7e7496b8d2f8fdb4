"""The host's /etc as other backends show it: a file is read from the public copy, or else is not there."""

from __future__ import annotations

import errno
import os

from ....linux import mounts
from .notify import AT_FDCWD, Call, refusal


class Settings:
    """`copy` is a descriptor of the copy, if there is one. `granted` are the paths that Landlock allows."""

    def __init__(self, copy: int | None, granted: list[str]) -> None:
        self._copy = copy
        self._readable = tuple(f"{path}/" for path in granted)

    def open(self, call: Call, path: str, flags: int) -> int | None:
        """For reading. None if the path does not lead into /etc, as many of those in /usr do."""
        try:
            found = call.hold(mounts.open_without_magic(AT_FDCWD, path, follow=not flags & os.O_NOFOLLOW))
            real = os.readlink(f"/proc/self/fd/{found}")
        except OSError:
            real = os.path.normpath(path)
        if not real.startswith("/etc/") or f"{real}/".startswith(self._readable):
            return None
        if self._copy is None:
            raise refusal(errno.ENOENT)
        try:  # a link of the copy's goes straight to its end, which is in /usr or in the copy
            real = os.path.normpath(os.readlink(real[len("/etc/") :], dir_fd=self._copy))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        if not f"{real}/".startswith(("/etc/", *self._readable)):
            raise refusal(errno.ENOENT)
        # With no link and no `..`, this stays in the copy, or in what was granted.
        name = real[len("/etc/") :] if real.startswith("/etc/") else real
        public = call.hold(mounts.open_path(name, self._copy))
        return os.open(f"/proc/self/fd/{public}", os.O_RDONLY | flags & os.O_DIRECTORY)
