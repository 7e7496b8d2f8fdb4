"""The sandbox's files. Each operation is done in the guest, as the guest user."""

from __future__ import annotations

import builtins
import errno
import io
import math
import os
import posixpath
from typing import Any, Literal

import attrs

from ..plan import Plan
from ..policy import values
from ..policy.mount import StrPath
from ..session.calls.exchange import Feed, Reader
from ..session.drivers.methods import awaitable, blocking
from ..session.drivers.steps import Op
from ..session.files import transfer
from ..session.ops.arguments import guest_user
from ..session.session import Session
from ..shared import Violation, trees
from ..shared.messages import FileStatus, FileTask, checked
from ..shared.plain import field

User = str | int | None

_WRITING = ("write", "mkdir", "remove")


@attrs.frozen
class FileInfo:
    """One entry of a directory. `mode` is the permission bits, and `modified` seconds since the epoch."""

    name: str
    kind: Literal["file", "directory", "link", "other"]
    size: int
    mode: int
    modified: float

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file."""
        return self.kind == "file"

    @property
    def is_dir(self) -> bool:
        """Whether it is a directory."""
        return self.kind == "directory"


def _file_info(record: Any) -> FileInfo:
    told = checked(FileStatus, record)
    info = FileInfo(told["name"], told["kind"], told["size"], told["mode"], told["modified"])
    in_range = 0 <= info.size < 2**63 and 0 <= info.mode <= 0o7777 and math.isfinite(info.modified)
    if "/" in info.name or not in_range:
        raise Violation("a file's description is malformed")
    return info


def _entry_info(record: Any) -> FileInfo:
    """A caller may well join the name to a directory of its own."""
    info = _file_info(record)
    if not trees.is_name(info.name):
        raise Violation("a listing names an entry outside its directory")
    return info


class FileOperations:
    """Paths are relative to the workdir. `user` needs `allow_root`. Failures are built-in `OSError`s."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def _plan(self) -> Plan:
        return self._session.plan

    def read_bytes(self, path: StrPath, *, max_bytes: int | None = None, user: User = None) -> Op[bytes]:
        """A regular file's content. One larger than `max_bytes` (default: `limits.disk`) raises EFBIG."""
        limit = self._limit(max_bytes)
        content = io.BytesIO()  # it hands over its buffer at the end, where a bytearray would be copied

        def keep(data: bytes) -> Op[None]:
            if content.tell() + len(data) > limit:
                raise OSError(errno.EFBIG, f"Larger than max_bytes={limit}", self._absolute(path))
            content.write(data)
            yield from ()

        yield from self._request(
            {"action": "read", "path": self._absolute(path), "max_bytes": limit}, user, reader=keep
        )
        return content.getvalue()

    def read_text(
        self, path: StrPath, *, encoding: str = "utf-8", max_bytes: int | None = None, user: User = None
    ) -> Op[str]:
        """A regular file's text, with its line ends as they are."""
        return (yield from self.read_bytes(path, max_bytes=max_bytes, user=user)).decode(encoding)

    def write_bytes(self, path: StrPath, data: bytes, *, user: User = None) -> Op[None]:
        """Write a regular file, making its directories if need be."""
        yield from self._request(
            {"action": "write", "path": self._absolute(path)},
            user,
            feed=Feed.of(data if type(data) is bytes else memoryview(data).tobytes()),
        )

    def write_text(self, path: StrPath, text: str, *, encoding: str = "utf-8", user: User = None) -> Op[None]:
        """Write text with its line ends as they are, making the file's directories if need be."""
        yield from self.write_bytes(path, str.encode(text, encoding), user=user)

    def list(self, path: StrPath = ".", *, user: User = None) -> Op[builtins.list[FileInfo]]:
        """A directory's entries, by name. Links are described, not followed."""
        running = yield from self._session.running()
        records = yield from self._request({"action": "list", "path": self._absolute(path)}, user)
        with transfer.checking_reply(running):
            return [_entry_info(record) for record in field({"entries": records}, "entries", list)]

    def stat(self, path: StrPath, *, follow_symlinks: bool = True, user: User = None) -> Op[FileInfo]:
        """Describe one file."""
        running = yield from self._session.running()
        record = yield from self._request(
            {"action": "stat", "path": self._absolute(path), "follow_symlinks": follow_symlinks}, user
        )
        with transfer.checking_reply(running):
            return _file_info(record)

    def exists(self, path: StrPath, *, user: User = None) -> Op[bool]:
        """Whether the path leads to anything."""
        try:
            yield from self.stat(path, user=user)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return False
            raise
        return True

    def mkdir(
        self, path: StrPath, *, parents: bool = True, exist_ok: bool = True, user: User = None
    ) -> Op[None]:
        """Make a directory, as `mkdir -p` does unless told otherwise."""
        yield from self._request(
            {"action": "mkdir", "path": self._absolute(path), "parents": parents, "exist_ok": exist_ok}, user
        )

    def remove(self, path: StrPath, *, recursive: bool = False, user: User = None) -> Op[None]:
        """Remove a file, a link or an empty directory; with `recursive`, a whole tree."""
        yield from self._request(
            {"action": "remove", "path": self._absolute(path), "recursive": recursive}, user
        )

    def upload(self, source: StrPath, target: StrPath | None = None, *, user: User = None) -> Op[None]:
        """Copy a host file or tree to `target` (default: its name, in the workdir). Links stay links."""
        origin = transfer.resolve_on_host(self._plan, os.path.abspath(source))
        os.stat(origin)
        inside = self._absolute(os.path.basename(os.path.abspath(source)) if target is None else target)
        running, name = (yield from self._session.running()), guest_user(self._plan.policy, user)
        left_out = yield from transfer.upload(running, origin, inside, user=name)
        yield from running.after_call()
        transfer.warn_left_out(left_out, origin, "special files")

    def download(
        self, source: StrPath, target: StrPath, *, max_bytes: int | None = None, user: User = None
    ) -> Op[None]:
        """Copy a guest file or tree to the host path `target`, up to `max_bytes` (default: `limits.disk`).

        Set-id bits are dropped. Special files, and links out of the tree, are left out with a warning.
        """
        inside, outside = (
            self._absolute(source),
            transfer.resolve_on_host(self._plan, os.path.abspath(target)),
        )
        running, name = (yield from self._session.running()), guest_user(self._plan.policy, user)
        left_out = yield from transfer.download(running, inside, outside, self._limit(max_bytes), name)
        transfer.warn_left_out(left_out, inside, "special files or links that lead outside")

    def _limit(self, max_bytes: int | None) -> int:
        if max_bytes is None:
            return self._plan.policy.limits.disk
        return values.size("max_bytes", max_bytes, least=0)

    def _absolute(self, path: StrPath) -> str:
        text = os.fspath(path)
        if not text or "\0" in text:
            raise ValueError(f"{text!r} is not a path")
        return posixpath.join(self._plan.policy.workdir, text)

    def _request(
        self,
        task: FileTask,
        user: User,
        *,
        feed: Feed | None = None,
        reader: Reader | None = None,
    ) -> Op[Any]:
        name = guest_user(self._plan.policy, user)
        running = yield from self._session.running()
        answer = yield from transfer.request(running, task, user=name, feed=feed, reader=reader)
        if task["action"] in _WRITING:
            yield from running.after_call()
        return answer


@attrs.frozen
class Files:
    """`Sandbox.files`. Paths are relative to the workdir, and failures are built-in `OSError`s."""

    _core: FileOperations = attrs.field(repr=False)

    read_bytes = blocking(FileOperations.read_bytes)
    read_text = blocking(FileOperations.read_text)
    write_bytes = blocking(FileOperations.write_bytes)
    write_text = blocking(FileOperations.write_text)
    list = blocking(FileOperations.list)
    stat = blocking(FileOperations.stat)
    exists = blocking(FileOperations.exists)
    mkdir = blocking(FileOperations.mkdir)
    remove = blocking(FileOperations.remove)
    upload = blocking(FileOperations.upload)
    download = blocking(FileOperations.download)


@attrs.frozen
class AsyncFiles:
    """`AsyncSandbox.files`: the methods of `Files`, awaitable."""

    _core: FileOperations = attrs.field(repr=False)

    read_bytes = awaitable(FileOperations.read_bytes)
    read_text = awaitable(FileOperations.read_text)
    write_bytes = awaitable(FileOperations.write_bytes)
    write_text = awaitable(FileOperations.write_text)
    list = awaitable(FileOperations.list)
    stat = awaitable(FileOperations.stat)
    exists = awaitable(FileOperations.exists)
    mkdir = awaitable(FileOperations.mkdir)
    remove = awaitable(FileOperations.remove)
    upload = awaitable(FileOperations.upload)
    download = awaitable(FileOperations.download)
