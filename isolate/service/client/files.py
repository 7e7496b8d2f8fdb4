"""A remote sandbox's files. Whatever the service sends is as untrusted as a guest's."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import posixpath
import sys
from typing import IO, Any

import attrs

from ...errors import ProtocolError, SnapshotError, printable
from ...handles.files import FileInfo, FileOperations, User, _content
from ...policy import values
from ...policy.mount import StrPath
from ...session.drivers.methods import awaitable, blocking
from ...session.drivers.steps import Op, offload
from ...session.files import transfer
from ...session.files.mounted import Mounted
from ...shared import Violation, trees
from ...snapshots.archive import explained
from ..protocol.values import path_text
from . import portable_files
from .calls import from_afar
from .remote import Remote

# Elsewhere there is no O_PATH, on which the embedded sandbox's own code for trees is built.
_IS_LINUX = sys.platform == "linux"


class RemoteFileOperations(FileOperations):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.target: tuple[Remote, dict[str, Any]] = remote, {}
        self._mounted = Mounted()

    def read_bytes(self, path: StrPath, *, max_bytes: int | None = None, user: User = None) -> Op[bytes]:
        """A regular file's content. One larger than `max_bytes` (default: `limits.disk`) raises EFBIG."""
        yield from self._remote.open()
        limit, content, inside = self._limit(max_bytes), io.BytesIO(), self._absolute(path)

        def keep(data: bytes) -> Op[None]:
            if content.tell() + len(data) > limit:
                raise OSError(errno.EFBIG, f"Larger than max_bytes={limit}", inside)
            content.write(data)
            yield from ()

        arguments = {"path": self._relative(inside), "max_bytes": limit, "user": user}
        yield from self._remote.call("files.read", arguments, readers={"content": keep})
        return content.getvalue()

    def write_bytes(self, path: StrPath, data: bytes | IO[bytes], *, user: User = None) -> Op[None]:
        """Write a regular file whole or not at all, making its directories. A file object is streamed."""
        yield from self._remote.call("files.write", {"path": path, "user": user}, _content(data))

    def list(self, path: StrPath = ".", *, user: User = None) -> Op[builtins.list[FileInfo]]:
        """A directory's entries, by name. Links are described, not followed."""
        entries: builtins.list[FileInfo] = yield from self._remote.call(
            "files.list", {"path": path, "user": user}
        )
        if not all(trees.is_name(entry.name) for entry in entries):
            raise _broken("a listing names an entry outside its directory")
        return entries

    stat = from_afar("files.stat", FileOperations.stat)
    exists = from_afar("files.exists", FileOperations.exists)
    mkdir = from_afar("files.mkdir", FileOperations.mkdir)
    remove = from_afar("files.remove", FileOperations.remove)

    def snapshot(self, path: StrPath) -> Op[None]:
        from ...host.atomic_file import AtomicFile

        destination = os.path.abspath(spelled := values.path("path", path))
        if spelled.endswith(("/", os.sep)):
            raise SnapshotError(printable(f"snapshot: {spelled} names a directory. Give a file's path."))
        yield from self._prepare()
        kind = AtomicFile if _IS_LINUX else portable_files.AtomicFile
        with (
            explained(f"snapshot: {destination}"),
            contextlib.closing(kind(self._resolve(destination))) as draft,
        ):

            def keep(data: bytes) -> Op[None]:
                yield from offload(lambda: draft.file.write(data))

            yield from self._remote.call("snapshot", {}, readers={"content": keep})
            yield from offload(draft.publish)

    def _limit(self, max_bytes: int | None) -> int:
        disk: int = self._remote.record["disk"]
        return disk if max_bytes is None else super()._limit(max_bytes)

    def _absolute(self, path: StrPath) -> str:
        text = path_text(path)
        if not text or "\0" in text:
            raise ValueError(f"{text!r} is not a path")
        return posixpath.join(self._remote.record["workdir"], text)

    def _relative(self, inside: str) -> str:
        """The service says where the workdir is, since on some backends each resume moves it."""
        for workdir in (self._remote.record["workdir"], *self._remote.earlier_workdirs):
            if inside.startswith(f"{workdir}/"):
                return inside[len(workdir) :].lstrip("/") or "."
        return inside

    def _prepare(self) -> Op[None]:
        yield from self._remote.open()
        if self._remote.transport.is_local and self._remote.record["has_mounts"]:
            self._mounted = Mounted(*(yield from self._remote.call("files.mounted", {})))

    def _resolve(self, path: str) -> str:
        return self._mounted.resolve(path) if _IS_LINUX else os.path.realpath(path)

    def _upload(self, origin: str, inside: str, as_file: str, user: User) -> Op[builtins.list[str]]:
        with contextlib.closing((trees if _IS_LINUX else portable_files).pack(origin)) as pieces:
            arguments = {"path": self._relative(inside), "file_path": self._relative(as_file), "user": user}
            left_out: builtins.list[str] = yield from self._remote.call("files.unpack", arguments, pieces)
        return left_out

    def _download(self, inside: str, outside: str, as_file: str, most: int | None, user: User) -> Op[None]:
        make = self._mounted.unpacker if _IS_LINUX else portable_files.Unpacker
        with contextlib.closing(make(inside, outside, as_file, self._limit(most))) as unpacker:

            def take(data: bytes) -> Op[None]:
                yield from offload(lambda: unpacker.feed(data))

            path, skipped = self._relative(inside), self._mounted.seen_inside(outside)
            arguments = {"path": path, "skipped": skipped, "drafts": unpacker.prefix, "user": user}
            try:
                yield from self._remote.call("files.pack", arguments, readers={"content": take})
                if not unpacker.complete:
                    raise Violation("a tree was cut short")
            except Violation as violation:
                raise _broken(violation) from None
            yield from offload(unpacker.finish)
        transfer.warn_of_download(inside, unpacker.left_out, unpacker.left_alone)


def _broken(cause: object) -> ProtocolError:
    return ProtocolError(f"The sandbox or its service broke the protocol: {cause}. Destroy the sandbox.")


@attrs.frozen
class RemoteFiles:
    """The methods of `Files`. A host path is the client's own."""

    _core: RemoteFileOperations = attrs.field(repr=False)

    read_bytes = blocking(RemoteFileOperations.read_bytes)
    read_text = blocking(RemoteFileOperations.read_text)
    write_bytes = blocking(RemoteFileOperations.write_bytes)
    write_text = blocking(RemoteFileOperations.write_text)
    list = blocking(RemoteFileOperations.list)
    stat = blocking(RemoteFileOperations.stat)
    exists = blocking(RemoteFileOperations.exists)
    mkdir = blocking(RemoteFileOperations.mkdir)
    remove = blocking(RemoteFileOperations.remove)
    upload = blocking(RemoteFileOperations.upload)
    download = blocking(RemoteFileOperations.download)


@attrs.frozen
class AsyncRemoteFiles:
    """The methods of `AsyncFiles`."""

    _core: RemoteFileOperations = attrs.field(repr=False)

    read_bytes = awaitable(RemoteFileOperations.read_bytes)
    read_text = awaitable(RemoteFileOperations.read_text)
    write_bytes = awaitable(RemoteFileOperations.write_bytes)
    write_text = awaitable(RemoteFileOperations.write_text)
    list = awaitable(RemoteFileOperations.list)
    stat = awaitable(RemoteFileOperations.stat)
    exists = awaitable(RemoteFileOperations.exists)
    mkdir = awaitable(RemoteFileOperations.mkdir)
    remove = awaitable(RemoteFileOperations.remove)
    upload = awaitable(RemoteFileOperations.upload)
    download = awaitable(RemoteFileOperations.download)
