"""Where isolate keeps things on the host."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

from ..errors import BackendUnavailableError

_ELSEWHERE = "Set ISOLATE_CACHE to a directory of your own."


def cache_directory() -> Path:
    """The caller's private cache, made if need be. What it holds gets run, so nobody else may change it."""
    path = cache_location()
    try:
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            os.makedirs(path, 0o700, exist_ok=True)
            status = os.lstat(path)
        if sys.platform != "win32":
            _make_private(path, status)
    except OSError as error:
        raise BackendUnavailableError(
            f"The cache {path} cannot be used: {error.strerror}.", _ELSEWHERE
        ) from error
    return Path(path)


def cache_location() -> str:
    if chosen := os.environ.get("ISOLATE_CACHE"):
        return os.path.abspath(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):  # The XDG specification says to ignore a relative path.
        base = os.path.expanduser("~/.cache")
    if not os.path.isabs(base):
        raise BackendUnavailableError("There is no home directory to keep a cache in.", _ELSEWHERE)
    return os.path.join(base, "isolate")


def _make_private(path: str, status: os.stat_result) -> None:
    caller = os.geteuid()
    if stat.S_ISLNK(status.st_mode):
        if status.st_uid not in (0, caller):
            raise BackendUnavailableError(f"The cache {path} is a link that another user made.", _ELSEWHERE)
        status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        raise BackendUnavailableError(f"The cache {path} is not a directory.", _ELSEWHERE)
    if status.st_uid != caller:
        raise BackendUnavailableError(
            f"The cache {path} belongs to another user ({status.st_uid}).", _ELSEWHERE
        )
    if status.st_mode & 0o022:
        raise BackendUnavailableError(
            f"The cache {path} is writable by other users.",
            f"If you trust what is in it, run `chmod 700` on it. Otherwise: {_ELSEWHERE}",
        )
    if status.st_mode & 0o055:
        os.chmod(path, 0o700)
