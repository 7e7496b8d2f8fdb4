"""A program that copies a tree and gives its files their owners, or removes a tree of such files.

An ordinary user can do either only in a user namespace, so it is a process of its own. It says when it is
there, and then reads its orders. If it fails, it prints the errno. Both trees are closed to other users, and
no link in them is followed.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import stat
import struct
import sys
import types
from typing import Any

_CLONE_NEWUSER = 0x10000000
_PR_SET_PDEATHSIG = 1
_THIRD_REVISION = b"\x03"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Copier:
    """`maps` are the extents from the image's uids and gids to ours, if those differ."""

    def __init__(self, target: str, attributes: dict[str, list[Any]], maps: list[Any] | None) -> None:
        self._target, self._attributes, self._maps = target, attributes, maps
        self._first_names: dict[int, str] = {}

    def copy(self, name: str, source: int | None, new_name: str, target: int | None, path: str) -> None:
        status = os.lstat(name, dir_fd=source)
        has_aliases = status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
        if has_aliases and (first := self._first_names.setdefault(status.st_ino, path)) != path:
            os.link(self._target + first, new_name, dst_dir_fd=target, follow_symlinks=False)
            return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), new_name, dir_fd=target)
            os.chown(new_name, *self._owner(path), dir_fd=target, follow_symlinks=False)
            os.utime(new_name, ns=(status.st_mtime_ns,) * 2, dir_fd=target, follow_symlinks=False)
            return
        old = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=source)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(new_name, 0o700, dir_fd=target)
            new = os.open(new_name, _DIRECTORY, dir_fd=target)
            for child in os.listdir(old):
                self.copy(child, old, child, new, f"{path}/{child}")
        else:
            new = os.open(new_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target)
            while os.sendfile(new, old, None, 1 << 30):
                pass
        self._describe(new, path, status)
        os.close(old)
        os.close(new)

    def update(self, old: int, new: int, path: str, written: set[str]) -> None:
        """Make the copy of a directory like it again, after removals and after the paths in `written`."""
        with os.scandir(old) as theirs, os.scandir(new) as ours:
            wanted, present = (
                {entry.name: entry.is_dir(follow_symlinks=False) for entry in side} for side in (theirs, ours)
            )
        kept = set()
        for name, is_directory in present.items():
            if wanted.get(name) == is_directory and (is_directory or f"{path}/{name}" not in written):
                kept.add(name)
            elif is_directory:
                import shutil  # slow, and few updates need it

                shutil.rmtree(name, dir_fd=new)
            else:
                os.unlink(name, dir_fd=new)
        for name, is_directory in wanted.items():
            if name not in kept:
                self.copy(name, old, name, new, f"{path}/{name}")
            elif is_directory:
                inner = os.open(name, _DIRECTORY, dir_fd=old), os.open(name, _DIRECTORY, dir_fd=new)
                self.update(*inner, f"{path}/{name}", written)
        if path in written or not kept == present.keys() == wanted.keys():
            self._describe(new, path, os.fstat(old))
        os.close(old)
        os.close(new)

    def _owner(self, path: str) -> tuple[int, int]:
        uid, gid, *_ = self._attributes.get(path) or (0, 0)
        return self._id(0, uid), self._id(1, gid)

    def _describe(self, new: int, path: str, status: os.stat_result) -> None:
        _, _, mode, capabilities = self._attributes.get(path) or (0, 0, stat.S_IMODE(status.st_mode), "")
        os.fchown(new, *self._owner(path))  # first, since it clears set-id bits and capabilities
        os.fchmod(new, mode)
        if capabilities:
            os.setxattr(new, "security.capability", self._for_our_root(bytes.fromhex(capabilities)))
        os.utime(new, ns=(status.st_mtime_ns,) * 2)

    def _id(self, side: int, id: int) -> int:
        if self._maps is None:
            return id
        return int(next(ours + id - first for first, ours, count in self._maps[side] if id < first + count))

    def _for_our_root(self, capabilities: bytes) -> bytes:
        """In this form they count only in a namespace whose root is the image's, and never on the host."""
        return capabilities[:3] + _THIRD_REVISION + capabilities[4:] + struct.pack("<I", self._id(0, 0))


def _remove(top: str) -> None:
    # An empty package stands in for ours, whose dependencies are not on this program's path.
    sys.modules["isolate"] = package = types.ModuleType("isolate")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    from isolate.linux.disk_usage import remove_tree

    remove_tree(top)


def main() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.argv[1:] and libc.unshare(_CLONE_NEWUSER):
        sys.exit(f"make a user namespace: {os.strerror(ctypes.get_errno())}")
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_long(signal.SIGKILL))
    os.write(1, b".")
    orders = json.load(sys.stdin.buffer)
    try:
        if "remove" in orders:
            _remove(orders["remove"])
        else:
            copier = Copier(orders["target"], orders["attributes"], orders["maps"])
            if orders["written"] is None:
                copier.copy(orders["source"], None, orders["target"], None, "")
            else:
                old, new = (os.open(orders[side], _DIRECTORY) for side in ("source", "target"))
                copier.update(old, new, "", set(orders["written"]))
    except OSError as error:
        print(error.errno, end="")
        sys.exit(f"{error.strerror}: {error.filename}" if error.filename else error.strerror)


if __name__ == "__main__":
    main()
