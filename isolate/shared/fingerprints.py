"""What shows whether each file of a tree has changed, with no content read. No link is followed."""

from __future__ import annotations

import errno
import os
import stat

from . import trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

# Begins the fingerprint of a directory whose files could not be seen. The error's number follows, and then
# the directory's own fingerprint, if nothing in it can change while that stays the same.
UNSEEN = "unseen"

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def survey(
    top: str, skipped: Container[str] = (), *, in_guest: bool = False
) -> dict[str, tuple[object, ...]]:
    """The keys are relative to `top`, which is "". `in_guest` opens, meanwhile, what its owner has shut."""
    files: dict[str, tuple[object, ...]] = {}

    def visit(parent: int, name: str, path: str, depth: int) -> None:
        try:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        except FileNotFoundError:
            return  # deleted since it was listed
        fingerprint = status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if not stat.S_ISDIR(status.st_mode):
            if path or stat.S_ISREG(status.st_mode):
                files[path] = fingerprint
        elif depth >= trees.MAX_DEPTH:
            files[path] = UNSEEN, errno.ENAMETOOLONG
        else:
            try:
                with trees.Opened(parent, name, status, (stat.S_IRUSR | stat.S_IXUSR) * in_guest):
                    visit_children(trees.open_to_list(name, parent), path, depth + 1)
            except PermissionError:
                can_enter = os.access(name, os.X_OK, dir_fd=parent)
                files[path] = (UNSEEN, errno.EACCES, *(() if can_enter else fingerprint))
            except OSError as error:
                if error.errno not in _GONE:
                    raise

    def visit_children(fd: int, path: str, depth: int) -> None:
        try:
            for child in os.listdir(fd):
                inner = f"{path}/{child}" if path else child
                if inner not in skipped:
                    visit(fd, child, inner, depth)
        finally:
            os.close(fd)

    directory, name = os.path.split(top)
    try:
        parent = trees.reach(directory)
    except OSError as error:
        if error.errno in _GONE:
            return files
        raise
    try:
        visit(parent, name or ".", "", 0)
    finally:
        os.close(parent)
    return files
