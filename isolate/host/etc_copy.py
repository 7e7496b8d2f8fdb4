"""A copy of the public part of the host's /etc, in the cache, so that a start shows it with one mount.

A copy never changes. A new one is made when the host's packages have, and one that is in use is never
removed. NAME.lock marks the directory NAME as whole, and its users hold a shared lock on that file.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import attrs

from ..errors import BackendUnavailableError, shortage
from .locks import lock, locked
from .paths import cache_directory, cache_location

# Where the host's files are. A test has a root of its own.
ROOT = ""

# Raise it when the rule for what is public changes.
_FORMAT = 2
# One of these changes when a package, a font or a certificate is installed or removed.
_WATCHED = ("/var/lib/dpkg/status", "/etc/ld.so.cache", "/etc/ssl/certs", "/etc/fonts/conf.d")
# Hosts or containers that share a cache each have a copy.
_MOST_KEPT = 4


@attrs.frozen
class EtcCopy:
    """The directory stays for as long as this object does."""

    path: str


_latest: tuple[object, EtcCopy] | None = None


def current(own: Mapping[str, str | Path | None]) -> EtcCopy | None:
    """The copy for the host as it is now, or None if the cache cannot hold one.

    `own` replaces paths of the host's, relative to /etc: by a file with that text, by a link to that `Path`,
    or by nothing. A name that ends in a slash becomes an empty directory.
    """
    global _latest
    try:
        state = cache_location(), ROOT, [_version(ROOT + path) for path in _WATCHED], own
        latest = _latest
        if not latest or latest[0] != state or not os.path.exists(f"{latest[1].path}/passwd"):
            # Nothing is synced to disk, so a copy is not trusted after a reboot.
            name = hashlib.sha256(ascii([_FORMAT, _boot(), *state[1:]]).encode()).hexdigest()[:32]
            latest = _latest = state, _hold(f"{_directory()}/{name}", own)
    except BackendUnavailableError:
        return None
    except OSError as error:
        if error.errno != errno.ENOSPC and (short := shortage(error, f"copy /etc: {error.strerror}")):
            raise short from None
        return None
    return latest[1]


def _version(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.cache
def _boot() -> bytes:
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        return file.read()


def _directory() -> Path:
    # Under `sudo -E`, a cache made by root in a user's home would lock that user out of it.
    nearest = cache_location()
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if os.stat(nearest).st_uid not in (0, os.geteuid()):
        raise PermissionError(nearest)
    directory = cache_directory() / "etc"
    directory.mkdir(0o700, exist_ok=True)
    return directory


def _hold(path: str, own: Mapping[str, str | Path | None]) -> EtcCopy:
    with ExitStack() as held:
        fd = _lock_if_whole(path, held)
        if fd is None:
            with locked(Path(path).parent):
                if (fd := _lock_if_whole(path, held)) is None:
                    _make(path, own)
                    fd = _lock_if_whole(path, held)
                    _remove_old(Path(path).parent)
        if fd is None:
            raise FileNotFoundError(path)
        os.utime(fd)  # those that were used longest ago go first
        copy = EtcCopy(path)
        # It is only closed, never unlocked, since a fork may go on using the copy.
        weakref.finalize(copy, os.close, fd)
        held.pop_all()
        return copy


def _lock_if_whole(path: str, held: ExitStack) -> int | None:
    with ExitStack() as attempt:
        fd = lock(f"{path}.lock", attempt, exclusive=False)
        if fd is None or not os.path.exists(f"{path}/passwd"):
            return None
        held.push(attempt.pop_all())
        return fd


def _make(path: str, own: Mapping[str, str | Path | None]) -> None:
    Path(f"{path}.lock").unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    os.mkdir(path)  # first, so that a cache which cannot be written costs no search
    try:
        _fill(path, own)
        Path(f"{path}.lock").touch(0o600)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise


def _fill(path: str, own: Mapping[str, str | Path | None]) -> None:
    from .public_etc import File, public_etc

    members = public_etc(ROOT, own)
    for name, ours in own.items():
        if ours is not None:
            members[name] = str(ours) if isinstance(ours, Path) else File(ours.encode(), is_program=False)

    @functools.cache
    def make_directory(name: str) -> None:
        if name:
            make_directory(os.path.dirname(name))
            os.mkdir(f"{path}/{name}")
        os.chmod(f"{path}/{name}", 0o755)  # whatever the caller's umask

    for name, member in members.items():
        make_directory(os.path.dirname(name))
        if isinstance(member, str):
            os.symlink(member, f"{path}/{name}")
        elif not name.endswith("/"):
            with open(f"{path}/{name}", "xb") as file:
                file.write(member.content)
                os.fchmod(file.fileno(), 0o755 if member.is_program else 0o644)


def _remove_old(directory: Path) -> None:
    def last_use(copy: Path) -> float:
        with contextlib.suppress(FileNotFoundError):  # its maker was killed
            return os.path.getmtime(f"{copy}.lock")
        return 0

    for path in sorted(filter(Path.is_dir, directory.iterdir()), key=last_use)[:-_MOST_KEPT]:
        with ExitStack() as cleanup, contextlib.suppress(OSError):
            if lock(f"{path}.lock", cleanup, exclusive=True, wait=False) is not None:
                os.unlink(f"{path}.lock")
                shutil.rmtree(path)
