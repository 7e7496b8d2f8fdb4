"""The system's programs and the caller's own Python, read-only."""

from __future__ import annotations

import functools
import os
import site
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping

import attrs

from ..shared.constants import GEMS_AT_HOME, PROGRAMS_AT_HOME
from .layout import AnyMount, Bind, Entry, Mask, is_within
from .skeleton import HOME, PRIVATE

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Container images often keep the application, and its secrets, here.
_NOT_PROGRAMS = ("/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/app")
# Tools keep these in step with /usr, so they are shown live, as /usr is. The rest of /etc is in `etc`.
_LIVE_ETC = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/pki/ca-trust/extracted")
# Indexes and caches of what is installed, which packages' own tools derive from /usr. The rest of dpkg's
# folder stays out, since the scripts of a private package may hold credentials.
INDEXES = ("/var/cache/fontconfig", "/var/lib/dpkg/status", "/var/lib/ghostscript", "/var/lib/texmf")
# A prefix may be a project's root, or conda's with every other environment in it, so it is never taken whole.
_PREFIX_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_ENVIRONMENT_PARTS = ("libexec", "share", "ssl")
_MAX_LINKS = 40
# /usr is read-only, so what would be installed there for everyone goes beneath the home directory.
_NPM_SETTINGS = Entry("/etc/npmrc", "file", "prefix=${HOME}/.local\n", mode=0o644)
_INSTALL_AT_HOME = {"NPM_CONFIG_GLOBALCONFIG": _NPM_SETTINGS.path, "GEM_HOME": f"{HOME}/{GEMS_AT_HOME}"}


@attrs.frozen
class Userland:
    """The programs that the guest has, and how to run its Python.

    `interpreter` names the host paths from which the caller's own Python loads code. `venv` is its virtual
    environment, if the guest's copy of that directory is one of our own making.
    """

    parts: tuple[Entry | AnyMount, ...]
    environment: Mapping[str, str]
    python: str | None
    interpreter: tuple[str, ...] = ()
    venv: str | None = None


def python_environment() -> dict[str, str]:
    """The variables under which a new interpreter finds the same packages as the caller's."""
    variables = {"LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
    if _user_packages():
        variables["PYTHONUSERBASE"] = site.getuserbase()
    return variables


def package_times(*others: str) -> list[int]:
    """These change when a package is installed or removed on the host, or an entry of `others` is."""
    paths = [*site.getsitepackages(), site.getusersitepackages(), *others]
    return [os.stat(path).st_mtime_ns for path in paths if os.path.exists(path)]


def _user_packages() -> list[str]:
    directory = site.getusersitepackages()
    return [directory] if site.ENABLE_USER_SITE and os.path.isdir(directory) else []


@functools.cache
def host_userland() -> Userland:
    python = list(filter(os.path.exists, _python_paths()))
    masks = [Mask(path) for path in _NOT_PROGRAMS if _has_content(path)]
    parts = shown([*_SYSTEM, *_LIVE_ETC, *filter(_is_open_to_all, INDEXES), *python], masks)
    parts.append(_NPM_SETTINGS)
    # A system's Python often has no `python`. A virtual environment has both, and a link would escape it.
    parts += (Entry(f"{PRIVATE}/bin/{name}", "link", sys.executable) for name in ("python", "python3"))
    own = os.path.dirname(sys.executable)
    first = [own, f"{PRIVATE}/bin"] if sys.prefix != sys.base_prefix else [f"{PRIVATE}/bin", own]
    search = [path for path in first if path not in SYSTEM_PATH.split(":")]
    at_home = [f"{HOME}/{folder}" for folder in PROGRAMS_AT_HOME]
    path = ":".join([*search, at_home[0], SYSTEM_PATH, *at_home[1:]])
    environment = {**python_environment(), **_INSTALL_AT_HOME, "PATH": path}
    interpreter = {os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, *python)}
    prefix = os.path.realpath(sys.prefix)
    is_own = sys.prefix != sys.base_prefix and not any(is_within(prefix, path) for path in _SYSTEM)
    venv = prefix if is_own else None
    return Userland(tuple(parts), environment, sys.executable, tuple(sorted(interpreter)), venv)


def shown(paths: Iterable[str], masks: Iterable[Mask] = ()) -> list[Entry | AnyMount]:
    """What shows those of `paths` that exist, each at its own place."""
    parts: list[Entry | AnyMount] = [*masks]
    for path in filter(os.path.exists, paths):
        parts += links_along(path)
        source = os.path.realpath(path)
        enclosing = [p for p in parts if not isinstance(p, Entry) and is_within(source, p.path)]
        if not isinstance(max(enclosing, key=lambda mount: len(mount.path), default=None), Bind):
            status = os.stat(source)
            private = not status.st_mode & stat.S_IROTH
            parts.append(Bind(source, source, stat.S_ISDIR(status.st_mode), as_sandbox=private))
    return parts


def _is_open_to_all(path: str) -> bool:
    return os.path.exists(path) and bool(os.lstat(path).st_mode & stat.S_IROTH) and not os.path.islink(path)


def callers_code() -> tuple[str, ...]:
    """The host paths of what runs outside the wall: the caller's Python, and isolate wherever that lies."""
    return (*host_userland().interpreter, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))


def _python_paths() -> Iterator[str]:
    for prefix in dict.fromkeys((sys.base_prefix, sys.base_exec_prefix, sys.prefix)):
        is_environment = any(os.path.exists(f"{prefix}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))
        for part in _PREFIX_PARTS + (_ENVIRONMENT_PARTS if is_environment else ()):
            yield os.path.join(prefix, part)
    yield from site.getsitepackages()
    yield from _user_packages()
    yield sys.executable


def _has_content(path: str) -> bool:
    try:
        return os.path.realpath(path) == path and bool(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # any other would leave it unmasked
        return False


def links_along(path: str) -> Iterator[Entry]:
    """Each link met in resolving `path`. Copies of them let the guest spell the path as the caller does."""
    resolved = "/"
    remaining = path.split("/")
    for _ in range(_MAX_LINKS):
        while remaining:
            step = os.path.normpath(os.path.join(resolved, remaining.pop(0)))
            if os.path.islink(step):
                break
            resolved = step
        else:
            return
        target = os.readlink(step)
        yield Entry(step, "link", target)
        remaining = target.split("/") + remaining
        if target.startswith("/"):
            resolved = "/"
