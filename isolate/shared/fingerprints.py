"""What shows whether each file of a tree has changed, with no content read. No link is followed."""

from __future__ import annotations

import errno
import os
import stat
import struct

from . import Violation, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

# Begins the fingerprint of a directory whose files could not be seen. The error's number follows, and then
# the directory's own fingerprint, if nothing in it can change while that stays the same.
UNSEEN = "unseen"
MOST_FILES = 700_000

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NUMBERS = struct.Struct("!Iqqq")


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
        prefix = path and f"{path}/"
        try:
            for child in os.listdir(fd):
                inner = prefix + child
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


def pack(files: dict[str, tuple[object, ...]]) -> tuple[str, bytes, dict[str, tuple[object, ...]]]:
    """The names in one text, their numbers in one block, and what does not fit those.

    As a dict, a survey would take longer to encode and decode than to make.
    """
    if len(files) > MOST_FILES:
        raise OSError(errno.EFBIG, "Too many files to report")
    names, numbers, rest = [], [], {}
    for name, fingerprint in files.items():
        try:
            numbers.append(_NUMBERS.pack(*fingerprint))
            names.append(name)
        except struct.error:
            rest[name] = fingerprint
    return "\0".join(names), b"".join(numbers), rest


def unpack(packed: object) -> dict[str, object]:
    """A guest's survey, checked, since a caller may well apply it to a directory of its own."""
    if type(packed) is not tuple or tuple(map(type, packed)) != (str, bytes, dict):
        raise Violation("a survey of files is malformed")
    names, numbers, rest = packed
    count = names.count("\0") + 1 if names or numbers else 0
    if count > MOST_FILES or len(numbers) != count * _NUMBERS.size or any("\0" in name for name in rest):
        raise Violation("a survey of files is malformed")
    files: dict[str, object] = dict(zip(names.split("\0"), _NUMBERS.iter_unpack(numbers)))
    files.update(rest)
    steps = "/".join(["", *filter(None, files), ""])
    if not trees.is_path(steps) or "//" in steps or "/./" in steps or "/../" in steps:
        raise Violation("a survey of files names a path outside its directory")
    return files
