"""What E2B's daemon does with files, beyond what the guest agent does. Each answer is a line of JSON."""

from __future__ import annotations

import errno
import functools
import grp
import json
import os
import pwd
import stat
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_METADATA = "user.e2b."
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}
_MOST_ENTRIES, _MOST_EVENTS = 100_000, 10_000
# By inotify's bits.
_EVENTS = {0x180: "CREATE", 0x2: "WRITE", 0x600: "REMOVE", 0x840: "RENAME", 0x4: "CHMOD"}
_OVERFLOW, _IS_DIRECTORY, _ONLY_DIRECTORY = 0x4000, 0x40000000, 0x1000000


def main(task: Callable[..., object], arguments: list[object]) -> None:
    try:
        _say({"value": task(*arguments)})
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        _say({"errno": error.errno or errno.EIO, "message": f"{error.strerror}{place}"})


def _say(answer: object) -> None:
    print(json.dumps(answer), flush=True)


def _text(name: str) -> str:
    """Protobuf's strings have no room for bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


@functools.lru_cache(maxsize=None)
def _name_of(look_up: Callable[[int], Any], number: int) -> str:
    try:
        name = str(look_up(number)[0])
    except KeyError:
        return str(number)
    return "user" if name == "sandbox" else _text(name)


def _metadata_names(file: str | int) -> list[str]:
    try:
        return [name for name in os.listxattr(file) if name.startswith(_METADATA)]
    except OSError:
        return []


def describe(path: str) -> dict[str, Any]:
    status = target = os.lstat(path)
    entry: dict[str, Any] = {}
    if stat.S_ISLNK(status.st_mode):
        entry["symlinkTarget"] = _text(os.path.realpath(path))
        target = os.stat(path) if os.path.exists(path) else status
    seconds, nanoseconds = divmod(min(max(status.st_mtime_ns, 0), 10**20), 10**9)
    readable = _metadata_names(path) if os.access(path, os.R_OK) else []
    return {
        **entry,
        "name": _text(os.path.basename(path)),
        "type": f"FILE_TYPE_{_TYPES.get(stat.S_IFMT(target.st_mode), 'UNSPECIFIED')}",
        "path": _text(path),
        "size": str(status.st_size),
        "mode": target.st_mode & 0o777,
        "permissions": stat.filemode(status.st_mode),
        "owner": _name_of(pwd.getpwuid, status.st_uid),
        "group": _name_of(grp.getgrgid, status.st_gid),
        "modifiedTime": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09}Z",
        "metadata": {
            _text(name[len(_METADATA) :]): os.getxattr(path, name).decode(errors="replace")
            for name in readable
        },
    }


def _beneath(directory: str, depth: int) -> Iterator[str]:
    for entry in sorted(os.scandir(directory), key=lambda each: each.name):
        yield entry.path
        if depth > 1 and entry.is_dir(follow_symlinks=False) and os.access(entry.path, os.R_OK | os.X_OK):
            yield from _beneath(entry.path, depth - 1)


def list_directory(path: str, depth: int) -> list[dict[str, Any]]:
    entries = []
    for each in _beneath(path, depth):
        try:
            entries.append(describe(each))
        except FileNotFoundError:
            continue  # deleted since it was listed
        if len(entries) > _MOST_ENTRIES:
            raise OSError(errno.EINVAL, "Too many files to list", path)
    return entries


def make_directory(path: str) -> dict[str, Any]:
    if os.path.lexists(path) and not os.path.isdir(path):
        raise OSError(errno.ENOTDIR, "It exists, and is not a directory", path)
    os.makedirs(path)
    return describe(path)


def move(source: str, target: str) -> dict[str, Any]:
    os.lstat(source)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.rename(source, target)
    except OSError as error:
        # /tmp and the home are separate mounts here.
        if error.errno != errno.EXDEV or os.path.isdir(target):
            raise
        __import__("shutil").move(source, target)
    return describe(target)


def write(path: str, size: int, metadata: dict[str, str]) -> None:
    """In place, so that a watcher sees it written. The host has all of the content by now."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    room = os.statvfs(os.path.dirname(path))
    if room.f_blocks and size > room.f_bavail * room.f_frsize + (
        os.path.isfile(path) and os.stat(path).st_size
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666), "wb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        for key, value in metadata.items():
            os.setxattr(file.fileno(), _METADATA + key, value.encode())
        for name in _metadata_names(file.fileno()):
            if name[len(_METADATA) :] not in metadata:
                os.removexattr(file.fileno(), name)
        if status.st_size:
            file.truncate(0)
        file.writelines(iter(lambda: os.read(0, 2**20), b""))


def name_the_user(home: str) -> None:
    """As root. The usual account gets E2B's name as its first, unless an image has one of that name."""
    for path, line in (
        ("/etc/passwd", f"user:x:1000:1000::{home}:/bin/bash"),
        ("/etc/group", "user:x:1000:"),
    ):
        with open(path, "r+") as file:
            if "\nuser:" not in "\n" + (text := file.read()):
                file.seek(0)
                file.write(f"{line}\n{text}")
    # PATH leads to what is installed beneath the usual home.
    if os.path.isdir("/home/sandbox") and not os.path.lexists("/home/sandbox/.local"):
        os.symlink(f"{home}/.local", "/home/sandbox/.local")


def _processes() -> tuple[int, int]:
    """The clock ticks that they have used, and their resident pages."""
    ticks = pages = 0
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            ticks, pages = ticks + sum(map(int, fields[11:15])), pages + int(fields[21])
        except (OSError, IndexError):
            continue  # it has ended
    return ticks, pages


def measure(workdir: str) -> list[float]:
    """Cores in use, and bytes of memory and of disk."""
    before, began = _processes()[0], time.monotonic()
    time.sleep(0.1)
    (ticks, pages), disk = _processes(), os.statvfs(workdir)
    cores = max(0, ticks - before) / os.sysconf("SC_CLK_TCK") / (time.monotonic() - began)
    return [cores, pages * os.sysconf("SC_PAGE_SIZE"), (disk.f_blocks - disk.f_bfree) * disk.f_frsize]


class _Watcher:
    def __init__(self, top: str, recursive: bool, with_entries: bool) -> None:
        import ctypes

        self._top, self._recursive, self._with_entries = top, recursive, with_entries
        self._libc, self._errno = ctypes.CDLL(None, use_errno=True), ctypes.get_errno
        self._directories: dict[int, str] = {}
        self.events: list[dict[str, Any]] = []
        self.fd = self._checked(self._libc.inotify_init1(os.O_NONBLOCK), top)
        self._add(top, is_new=False)

    def _checked(self, result: int, path: str) -> int:
        if result < 0:
            raise OSError(self._errno(), os.strerror(self._errno()), path)
        return result

    def _add(self, path: str, *, is_new: bool) -> None:
        """What a new directory got before its watch began is reported too."""
        result = self._libc.inotify_add_watch(self.fd, os.fsencode(path), sum(_EVENTS) | _ONLY_DIRECTORY)
        self._directories[self._checked(result, path)] = path
        for entry in list(os.scandir(path)) if self._recursive else ():
            try:
                if is_new:
                    self._note(entry.path, "CREATE")
                if entry.is_dir(follow_symlinks=False):
                    self._add(entry.path, is_new=is_new)
                elif is_new and entry.stat(follow_symlinks=False).st_size:
                    self._note(entry.path, "WRITE")
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue

    def _note(self, path: str, kind: str) -> None:
        event: dict[str, Any] = {
            "name": _text(os.path.relpath(path, self._top)),
            "type": f"EVENT_TYPE_{kind}",
        }
        try:
            if self._with_entries and kind not in ("REMOVE", "RENAME"):
                event["entry"] = describe(path)
        except OSError:
            pass  # it is gone already
        self.events.append(event)

    def read(self) -> None:
        while True:
            try:
                data = os.read(self.fd, 65536)
            except BlockingIOError:
                return
            while data:
                watch, mask, _, size = memoryview(data[:16]).cast("I")
                name, data = os.fsdecode(data[16 : 16 + size].rstrip(b"\0")), data[16 + size :]
                if mask & _OVERFLOW or len(self.events) > _MOST_EVENTS:
                    raise OSError(errno.EOVERFLOW, "Too many events were left unread. Watch again", self._top)
                if watch in self._directories:
                    self._take(self._directories[watch], name, mask)

    def _take(self, directory: str, name: str, mask: int) -> None:
        if not name and directory != self._top:
            return  # its parent tells of it
        path = os.path.join(directory, name)
        for kind in (kind for bits, kind in _EVENTS.items() if mask & bits):
            self._note(path, kind)
            if kind == "CREATE" and mask & _IS_DIRECTORY and self._recursive:
                try:
                    self._add(path, is_new=True)
                except (FileNotFoundError, NotADirectoryError, PermissionError):
                    continue


def watch(path: str, recursive: bool, with_entries: bool, is_polled: bool) -> None:
    """It answers once it is watching, and then with the new events: for each byte of input, if polled."""
    import select

    watcher = _Watcher(path, recursive, with_entries)
    _say({"value": []})
    while True:
        is_asked = 0 in select.select([0, watcher.fd], [], [])[0]
        if is_asked and not os.read(0, 1):
            return
        watcher.read()
        if is_asked or (watcher.events and not is_polled):
            _say({"value": watcher.events})
            watcher.events = []
