"""The kernel's descriptor-based mount calls."""

from __future__ import annotations

import ctypes
import os
import struct

from ..shared import libc

MS_NOSUID, MS_NODEV, MS_NOEXEC = 2, 4, 8
MS_REC, MS_PRIVATE = 0x4000, 0x40000

_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}

_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_BOTH_BY_DESCRIPTOR = 0x04 | 0x40
_RESOLVE_NO_MAGICLINKS, _RESOLVE_NO_SYMLINKS = 2, 4
_ATTR_RDONLY, _ATTR_NOSUID, _ATTR_NODEV, _ATTR_IDMAP = 1, 2, 4, 0x100000
_STATFS_SIZE, _TMPFS_AND_RAMFS = 256, (0x01021994, 0x858458F6)


def open_path(path: str, directory: int = _AT_FDCWD) -> int:
    """A descriptor for `path`, which may have no link anywhere along it."""
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    return libc.call(
        "syscall",
        _OPENAT2,
        directory,
        os.fsencode(path),
        how,
        len(how),
        doing=f"open {path}",
        step="reach path",
    )


def is_in_memory(path: str) -> bool:
    status = ctypes.create_string_buffer(_STATFS_SIZE)
    libc.call("statfs", os.fsencode(path), ctypes.addressof(status), doing=f"look at {path}")
    return struct.unpack_from("I", status)[0] in _TMPFS_AND_RAMFS


def open_without_magic(directory: int, path: str, *, follow: bool) -> int:
    """A descriptor for `path`, reached through none of /proc's links to what a process holds."""
    flags = os.O_PATH | os.O_CLOEXEC | (0 if follow else os.O_NOFOLLOW)
    how = struct.pack("QQQ", flags, 0, _RESOLVE_NO_MAGICLINKS)
    return libc.call("syscall", _OPENAT2, directory, os.fsencode(path), how, len(how), doing=f"open {path}")


def clone_tree(source: str, *, writable: bool = False, device: bool = False, recursive: bool = True) -> int:
    """A detached, private, nosuid copy of the mounts at `source`."""
    origin = open_path(source)
    try:
        flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
        tree = libc.call("syscall", _OPEN_TREE, origin, b"", flags, doing=f"bind {source}")
    finally:
        os.close(origin)
    try:
        attributes = _ATTR_NOSUID | (0 if device else _ATTR_NODEV) | (0 if writable else _ATTR_RDONLY)
        _set_attributes(tree, attributes, f"restrict {source}", propagation=MS_PRIVATE)
    except OSError:
        os.close(tree)
        raise
    return tree


def map_owners(tree: int, user_namespace: int) -> None:
    """Show a detached tree's owners through a user namespace's map."""
    _set_attributes(tree, _ATTR_IDMAP, "idmap the mount", user_namespace=user_namespace)


def make_read_only(path: str) -> None:
    """Make one mount read-only, and leave those beneath it as they are."""
    fd = open_path(path)
    try:
        _set_attributes(fd, _ATTR_RDONLY, f"make {path} read-only", recursive=False)
    finally:
        os.close(fd)


def _set_attributes(
    tree: int,
    attributes: int,
    doing: str,
    *,
    propagation: int = 0,
    user_namespace: int = 0,
    recursive: bool = True,
) -> None:
    request = struct.pack("QQQQ", attributes, 0, propagation, user_namespace)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    libc.call("syscall", _MOUNT_SETATTR, tree, b"", flags, request, len(request), doing=doing)


def attach(tree: int, target: str) -> None:
    """Mount a detached tree, and close it."""
    point = open_path(target)
    try:
        flags = _MOVE_MOUNT_BOTH_BY_DESCRIPTOR
        libc.call(
            "syscall",
            _MOVE_MOUNT,
            tree,
            b"",
            point,
            b"",
            flags,
            doing=f"mount on {target}",
            step="reach path",
        )
    finally:
        os.close(point)
        os.close(tree)


def pivot_to_working_directory() -> None:
    """Make the working directory the root, and let go of the old one."""
    libc.call("syscall", _PIVOT_ROOT[os.uname().machine], b".", b".", doing="pivot_root")
    libc.detach(".")
    os.chdir("/")
