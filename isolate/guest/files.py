"""File operations, done by a worker process as the guest user. Content travels on stdin and stdout."""

from __future__ import annotations

import errno
import os
import stat

from ..shared import frames, plain, trees
from .restoring import Restorer
from .saving import Saver
from .workload import PRIVATE_FD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any


def serve(request: dict[str, Any], actions: dict[str, Callable[..., object]]) -> int:
    try:
        reply = {"value": actions[request["action"]](request["path"], **request["options"])}
    except OSError as error:
        name = error.filename if isinstance(error.filename, str) else None  # it may be a descriptor
        reply = {"errno": error.errno or errno.EIO, "message": error.strerror or str(error), "filename": name}
    try:
        encoded = plain.encode(reply, *request["room"])
    except plain.TooLarge:
        encoded = plain.encode({"errno": errno.EFBIG, "message": "Too many files to report"})
    write_all(PRIVATE_FD, [encoded])
    return 0


def chunks(fd: int) -> Iterable[bytes]:
    return iter(lambda: os.read(fd, frames.MAX_DATA), b"")


def write_all(fd: int, pieces: Iterable[bytes]) -> None:
    with open(fd, "wb", frames.MAX_DATA // 4, closefd=False) as file:
        file.writelines(pieces)


def _read(path: str, max_bytes: int) -> None:
    fd = trees.open_regular(path, os.O_RDONLY)
    if os.fstat(fd).st_size > max_bytes:
        raise OSError(errno.EFBIG, f"Larger than max_bytes={max_bytes}", path)
    write_all(1, chunks(fd))


def _write(path: str, mode: int | None = None) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        fd = trees.open_regular(path, flags)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = trees.open_regular(path, flags)
    write_all(fd, chunks(0))
    if mode is not None:
        os.fchmod(fd, mode)
    os.close(fd)


def _describe(name: str, status: os.stat_result) -> dict[str, Any]:
    facts = {"size": status.st_size, "mode": stat.S_IMODE(status.st_mode), "modified": status.st_mtime}
    return {"name": name, "kind": trees.kind_of(status), **facts}


def _stat(path: str, follow_symlinks: bool) -> dict[str, Any]:
    return _describe(os.path.basename(path.rstrip("/")), os.stat(path, follow_symlinks=follow_symlinks))


def _list(path: str) -> list[dict[str, Any]]:
    entries = []
    for name in sorted(os.listdir(path)):
        try:
            entries.append(_describe(name, os.lstat(os.path.join(path, name))))
        except FileNotFoundError:
            continue  # deleted since it was listed
    return entries


def _mkdir(path: str, parents: bool, exist_ok: bool) -> None:
    if parents:
        os.makedirs(path, exist_ok=exist_ok)
    elif not (exist_ok and os.path.isdir(path)):
        os.mkdir(path)


def _remove(path: str, recursive: bool) -> None:
    path = path.rstrip("/") or "/"  # or a link to a directory would be followed
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    for name in os.listdir(path) if recursive else ():
        _remove(os.path.join(path, name), recursive)
    os.rmdir(path)


def _unpack(path: str) -> list[str]:
    unpacker = trees.Unpacker(os.path.realpath(path), allows_link=lambda depth, target: True)
    try:
        for chunk in chunks(0):
            unpacker.feed(chunk)
    finally:
        unpacker.close()
    return unpacker.left_out


def saving_since(began: int) -> Callable[..., None]:
    def save(path: str, skipped: list[str], given: list[dict[str, Any]], layered: bool) -> None:
        write_all(1, Saver(path, skipped, given, began if layered else None).frames())

    return save


ACTIONS: dict[str, Callable[..., object]] = {
    "read": _read,
    "write": _write,
    "stat": _stat,
    "list": _list,
    "mkdir": _mkdir,
    "remove": _remove,
    "pack": lambda path: write_all(1, trees.pack(os.path.realpath(path))),
    "unpack": _unpack,
    "restore": lambda path, mount_points: Restorer(chunks(0), mount_points).run(),
    "fingerprints": lambda path, skipped: trees.fingerprints(os.path.realpath(path), set(skipped)),
}
