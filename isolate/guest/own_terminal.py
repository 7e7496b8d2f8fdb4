"""/dev/tty under a kernel that fails to open it, as gVisor's does.

It becomes a link to a descriptor, which a command on a terminal is started with and its children inherit.
"""

from __future__ import annotations

import errno
import os

_PATH = "/dev/tty"
# Above what scripts take for their own redirections, and below the workload's private descriptors.
_FD = 199


def replace_if_broken() -> None:
    """The agent has no terminal, for which a sound kernel says ENXIO."""
    try:
        os.close(os.open(_PATH, os.O_RDWR))
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOENT):
            if os.path.lexists(_PATH):
                os.unlink(_PATH)
            os.symlink(f"/proc/self/fd/{_FD}", _PATH)


def pass_on(terminal: int) -> None:
    if os.path.islink(_PATH):
        os.dup2(terminal, _FD)
