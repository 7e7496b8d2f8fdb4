"""File operations, done by a worker process as the guest user. Content travels on stdin and stdout."""

from __future__ import annotations

import errno
import os
import stat

from ..shared import drafts, fingerprints, frames, plain, trees
from ..shared.unpacking import Unpacker
from .restoring import Restorer
from .saving import Saver
from .splicing import move_from_stdin
from .workload import PRIVATE_FD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from ..shared.messages import FileAnswer, FileStatus, FileTask, UnpackTask, WorkerOptions, WriteTask


def serve(request: WorkerOptions, work: Callable[[], object]) -> int:
    write_all(PRIVATE_FD, [answer_of(request, work)])
    return 0


def answer_of(request: WorkerOptions, work: Callable[[], object]) -> bytes:
    answer: FileAnswer
    try:
        answer = {"value": work()}
    except OSError as error:
        name = error.filename if isinstance(error.filename, str) else None  # it may be a descriptor
        message = error.strerror or str(error)
        answer = {"error": {"errno": error.errno or errno.EIO, "message": message, "filename": name}}
    try:
        return plain.encode(answer, *request["room"])
    except plain.TooLarge:
        answer = {"error": {"errno": errno.EFBIG, "message": "Too many files to report", "filename": None}}
        return plain.encode(answer)


def carry_out_small(task: FileTask, began: int, send: Callable[[Iterable[bytes]], None]) -> object:
    """These leave nothing behind in the process, so that it can do one after another."""
    path = task["path"]
    if task["action"] == "read":
        _read(path, task["max_bytes"], send)
    elif task["action"] == "write":
        _write(task)
    elif task["action"] == "stat":
        return _stat(path, task["follow_symlinks"])
    elif task["action"] == "list":
        return _list(path)
    elif task["action"] == "mkdir":
        _mkdir(path, task["parents"], task["exist_ok"])
    elif task["action"] == "remove":
        _remove(path, task["recursive"])
    elif task["action"] == "save":
        send(Saver(path, task["skipped"], task["given"], began if task["layered"] else None).frames())
    elif task["action"] == "fingerprints":
        files = fingerprints.survey(os.path.realpath(path), set(task["skipped"]), in_guest=True)
        return fingerprints.pack(files)
    return None


def carry_out(task: FileTask, began: int) -> object:
    """`began` is when the sandbox started, by the clock that stamps files."""
    path = task["path"]
    if task["action"] == "fill":
        _fill(path, task["mode"], task["modified"])
    elif task["action"] == "pack":
        _pack(path, task["hidden"], task["skipped"], task["drafts"])
    elif task["action"] == "restore":
        return Restorer(path, chunks(0), task["mount_points"]).run()
    elif task["action"] == "contents":
        write_all(1, _contents(b"".join(chunks(0)).split(b"\0"), task["each"], task["in_all"]))
    elif task["action"] == "unpack":
        return _unpack(task)
    else:
        return carry_out_small(task, began, lambda pieces: write_all(1, pieces))
    return None


def chunks(fd: int) -> Iterable[bytes]:
    return iter(lambda: os.read(fd, frames.MAX_DATA), b"")


def write_all(fd: int, pieces: Iterable[bytes]) -> None:
    with open(fd, "wb", frames.MAX_DATA // 4, closefd=False) as file:
        file.writelines(pieces)


def _read(path: str, max_bytes: int, send: Callable[[Iterable[bytes]], None]) -> None:
    fd, status = trees.open_with_status(path, os.O_RDONLY)
    try:
        if status.st_size > max_bytes:
            raise OSError(errno.EFBIG, f"Larger than max_bytes={max_bytes}", path)
        send(chunks(fd))
    finally:
        os.close(fd)


def _contents(paths: list[bytes], each: int, room: int) -> Iterator[bytes]:
    """For each file or link, its data, and an END with an error's number and the mode."""
    for path in map(os.fsdecode, paths):
        try:
            status = os.lstat(path)
            left = status.st_size
            if left > min(each, room):
                raise OSError(errno.EFBIG, "")
            room -= left
            if stat.S_ISLNK(status.st_mode):
                yield frames.pack(frames.DATA, payload=os.fsencode(os.readlink(path))[:left])
            elif not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "")
            else:
                with open(trees.open_regular(path, os.O_RDONLY | os.O_NOFOLLOW), "rb", 0) as file:
                    while left and (data := file.read(min(left, frames.MAX_DATA))):
                        left -= len(data)
                        yield frames.pack(frames.DATA, payload=data)
            ending = 0, status.st_mode
        except OSError as error:
            ending = error.errno or errno.EIO, 0
        yield frames.pack(frames.END, payload=plain.encode(ending))


def _content() -> Iterator[bytes]:
    """A file's content comes as frames, since stdin also ends when the call is stopped."""
    decoder = frames.Decoder(frames.MAX_DATA)
    for chunk in chunks(0):
        for kind, _, _, payload in decoder.feed(chunk):
            if kind == frames.END:
                return
            yield payload
    raise OSError(errno.ECANCELED, "The content was cut short")


def _receive(task: WriteTask, fd: int) -> None:
    if "content" in task:
        drafts.write_all(fd, task["content"])
    elif "size" in task:
        move_from_stdin(fd, task["size"])
    else:
        for data in _content():
            drafts.write_all(fd, data)


def _status_if_writable(path: str, *, follow: bool = False) -> os.stat_result | None:
    """Of the file, if there is one. It is opened, since a rename would get past its own mode."""
    try:
        fd, status = trees.open_with_status(path, os.O_WRONLY | (0 if follow else os.O_NOFOLLOW))
    except FileNotFoundError:
        return None
    os.close(fd)
    return status


def _write(task: WriteTask) -> None:
    path, spare = task["path"], task["spare"]
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    try:
        old, real = _status_if_writable(path), path
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        old, real = _status_if_writable(path, follow=True), os.path.realpath(path)
    directory, name = os.path.split(real)
    try:
        parent = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        parent = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    draft = drafts.Draft(name, drafts.new_prefix())
    try:
        mode = old.st_mode & 0o777 if old else 0o666
        draft.begin(
            parent, old, mode, spare, umask=True, keep_inode=bool(old and old.st_nlink > 1), path=real
        )
        _receive(task, draft.fd)
        draft.seal(parent)
        draft.publish(parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        try:
            draft.discard(parent)
        finally:
            os.close(parent)


def _fill(path: str, mode: int, modified: int) -> None:
    fd = trees.open_regular(path, os.O_WRONLY | os.O_TRUNC)
    write_all(fd, _content())
    os.fchmod(fd, mode)
    os.utime(fd, ns=(modified, modified))
    os.close(fd)


def _pack(path: str, hidden: list[str], skipped: list[str], draft_prefix: str) -> None:
    top = os.path.realpath(path)
    prefix = top.rstrip("/") + "/"
    if any(prefix.startswith(f"{place}/") for place in hidden):
        raise OSError(errno.EACCES, trees.HIDDEN, path)
    beneath = {place[len(prefix) :] for place in hidden + skipped if place.startswith(prefix)}
    write_all(1, trees.pack(top, beneath, draft_prefix))


def _describe(name: str, status: os.stat_result) -> FileStatus:
    return {
        "name": name,
        "kind": trees.kind_of(status),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": status.st_mtime,
    }


def _stat(path: str, follow_symlinks: bool) -> FileStatus:
    return _describe(os.path.basename(path.rstrip("/")), os.stat(path, follow_symlinks=follow_symlinks))


def _list(path: str) -> list[FileStatus]:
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


def _unpack(task: UnpackTask) -> list[str]:
    top, file_top = os.path.realpath(task["path"]), os.path.realpath(task["file_path"])
    unpacker = Unpacker(top, task["spare"], file_top=file_top)
    try:
        for chunk in chunks(0):
            unpacker.feed(chunk)
        if not unpacker.complete:
            raise OSError(errno.ECANCELED, "The tree was cut short")
        unpacker.finish()
    finally:
        unpacker.close()
    return unpacker.left_out
