"""The sandbox's files. Each operation is done in the guest, as the guest user."""

from __future__ import annotations

import builtins
import errno
import io
import math
import os
import posixpath
from collections.abc import Iterator
from typing import IO, Any, Literal

import attrs

from ..plan import Plan
from ..plan.layout import is_within
from ..policy import values
from ..policy.mount import StrPath
from ..session.calls.exchange import Reader
from ..session.drivers.methods import awaitable, blocking
from ..session.drivers.steps import Op
from ..session.files import transfer
from ..session.ops.arguments import guest_user
from ..session.session import Session
from ..shared import Violation, frames, trees
from ..shared.checking import checked
from ..shared.messages import FileStatus, FileTask
from ..shared.plain import field

User = str | int | None

_WRITING = ("mkdir", "remove")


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


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    while (piece := file.read(frames.MAX_DATA)) != b"":
        if not isinstance(piece, bytes | bytearray):
            raise TypeError(f"read() gave {type(piece).__name__}. Give a blocking file, opened with 'rb'")
        yield piece


def _content(data: bytes | IO[bytes]) -> bytes | Iterator[bytes]:
    try:
        return data if type(data) is bytes else memoryview(data).tobytes()  # type: ignore[arg-type]
    except TypeError:
        if isinstance(data, io.TextIOBase) or not hasattr(data, "read"):
            raise TypeError(f"Give bytes, or a file opened with 'rb', not {type(data).__name__}") from None
        return _pieces(data)  # type: ignore[arg-type]


def _names_directory(path: StrPath) -> bool:
    return os.path.basename(path) in ("", ".", "..")


class FileOperations:
    """Paths are relative to the workdir. `user` needs `allow_root`. Failures are built-in `OSError`s."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def _plan(self) -> Plan:
        return self._session.plan

    def read_bytes(self, path: StrPath, *, max_bytes: int | None = None, user: User = None) -> Op[bytes]:
        """A regular file's content. One larger than `max_bytes` (default: `limits.disk`) raises EFBIG."""
        yield from self._session.learn_workdir()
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

    def write_bytes(self, path: StrPath, data: bytes | IO[bytes], *, user: User = None) -> Op[None]:
        """Write a regular file whole or not at all, making its directories. A file object is streamed."""
        yield from self._session.learn_workdir()
        inside, content, name = self._absolute(path), _content(data), guest_user(self._plan.policy, user)
        running = yield from self._session.running()
        self._check_shown(inside)
        yield from transfer.write(running, inside, content, name)
        yield from running.after_call()

    def write_text(self, path: StrPath, text: str, *, encoding: str = "utf-8", user: User = None) -> Op[None]:
        """Write text with its line ends as they are, making the file's directories if need be."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}. For bytes, use write_bytes().")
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
        yield from self._session.learn_workdir()
        yield from self._request(
            {"action": "mkdir", "path": self._absolute(path), "parents": parents, "exist_ok": exist_ok}, user
        )

    def remove(self, path: StrPath, *, recursive: bool = False, user: User = None) -> Op[None]:
        """Remove a file, a link or an empty directory; with `recursive`, a whole tree."""
        yield from self._session.learn_workdir()
        yield from self._request(
            {"action": "remove", "path": self._absolute(path), "recursive": recursive}, user
        )

    def upload(
        self, source: StrPath | IO[bytes], target: StrPath | None = None, *, user: User = None
    ) -> Op[None]:
        """Copy a host file, tree or file object to `target` (default: its name, in the workdir).

        Links stay links. A file goes into a `target` that ends with a slash.
        """
        is_path = isinstance(source, str | os.PathLike)
        called = source if is_path else getattr(source, "name", None)
        own_name = os.path.basename(os.path.abspath(called)) if isinstance(called, str | os.PathLike) else ""
        needs_name = target is None or _names_directory(target)
        if needs_name and not own_name and not is_path:
            raise TypeError(f"This {type(source).__name__} has no name, so give a file's path as `target`")
        yield from self._prepare()
        inside = self._absolute(own_name if target is None else target)
        as_file = posixpath.join(inside, own_name) if needs_name and target is not None else inside
        if not isinstance(source, str | os.PathLike):
            yield from self.write_bytes(as_file, source, user=user)
            return
        origin = self._resolve(os.path.abspath(source))
        os.stat(origin)
        left_out = yield from self._upload(origin, inside, as_file, user)
        transfer.warn_left_out(left_out, origin, "special files")

    def download(
        self, source: StrPath, target: StrPath, *, max_bytes: int | None = None, user: User = None
    ) -> Op[None]:
        """Copy a guest file or tree to the host path `target`, up to `max_bytes` (default: `limits.disk`).

        If it fails, nothing has changed. A file goes into a `target` that ends with a slash. Set-id bits are
        dropped. Special files, and links out of the tree, are left out with a warning.
        """
        yield from self._prepare()
        inside = self._absolute(source)
        outside = as_file = self._resolve(os.path.abspath(target))
        if _names_directory(target) and not _names_directory(inside):
            as_file = os.path.join(outside, posixpath.basename(inside))
            if os.path.islink(as_file) and (yield from self.stat(source, user=user)).is_file:
                as_file = self._resolve(as_file)
        yield from self._download(inside, outside, as_file, max_bytes, user)

    # The client of a service has its own versions of these four.

    def _prepare(self) -> Op[None]:
        return self._session.learn_workdir()

    def _resolve(self, path: str) -> str:
        return transfer.resolve_on_host(self._plan, path)

    def _upload(self, origin: str, inside: str, as_file: str, user: User) -> Op[builtins.list[str]]:
        running, name = (yield from self._session.running()), guest_user(self._plan.policy, user)
        left_out = yield from transfer.upload(running, origin, inside, file_target=as_file, user=name)
        yield from running.after_call()
        return left_out

    def _download(self, inside: str, outside: str, as_file: str, most: int | None, user: User) -> Op[None]:
        running, name = (yield from self._session.running()), guest_user(self._plan.policy, user)
        yield from transfer.download(running, inside, outside, as_file, self._limit(most), name)

    def _check_shown(self, path: str) -> None:
        """Only for the sake of the message: by any other path too, the guest finds nothing to open."""
        if any(is_within(posixpath.normpath(path), hidden) for hidden in transfer.hidden_paths(self._plan)):
            raise OSError(errno.EACCES, trees.HIDDEN, path)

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
        reader: Reader | None = None,
    ) -> Op[Any]:
        name = guest_user(self._plan.policy, user)
        running = yield from self._session.running()
        if task["action"] == "read":
            self._check_shown(task["path"])
        answer = yield from transfer.request(running, task, user=name, reader=reader)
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
