"""The system's programs and the caller's own Python, read-only."""

from __future__ import annotations

import functools
import glob
import os
import site
import stat
import sys
from collections.abc import Iterator, Mapping

import attrs

from .layout import AnyMount, Bind, Entry, Mask, is_within
from .skeleton import PRIVATE

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Container images often keep the application, and its secrets, here.
_NOT_PROGRAMS = ("/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/app")
# What programs need from /etc in order to run. None of it is private.
_ETC = (
    "alternatives",
    "fonts",
    "java-*",
    "ld.so.cache",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "pki/ca-trust/extracted",
    "protocols",
    "services",
    "ssl/certs",
)
# A prefix may be a project's root, or conda's with every other environment in it, so it is never taken whole.
_PREFIX_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_ENVIRONMENT_PARTS = ("libexec", "share", "ssl")
_MAX_LINKS = 40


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
    wanted = [*_SYSTEM, *(path for pattern in _ETC for path in glob.glob(f"/etc/{pattern}")), *python]
    masks = [Mask(path) for path in _NOT_PROGRAMS if _has_content(path)]
    parts: list[Entry | AnyMount] = [*masks]
    for path in filter(os.path.exists, wanted):
        parts += links_along(path)
        source = os.path.realpath(path)
        enclosing = [p for p in parts if not isinstance(p, Entry) and is_within(source, p.path)]
        if not isinstance(max(enclosing, key=lambda mount: len(mount.path), default=None), Bind):
            status = os.stat(source)
            private = not status.st_mode & stat.S_IROTH
            parts.append(Bind(source, source, stat.S_ISDIR(status.st_mode), as_sandbox=private))
    # A system's Python often has no `python`. A virtual environment has both, and a link would escape it.
    parts += (Entry(f"{PRIVATE}/bin/{name}", "link", sys.executable) for name in ("python", "python3"))
    own = os.path.dirname(sys.executable)
    first = [own, f"{PRIVATE}/bin"] if sys.prefix != sys.base_prefix else [f"{PRIVATE}/bin", own]
    search = [path for path in first if path not in SYSTEM_PATH.split(":")]
    environment = {**python_environment(), "PATH": ":".join([*search, SYSTEM_PATH])}
    interpreter = {os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, *python)}
    prefix = os.path.realpath(sys.prefix)
    is_own = sys.prefix != sys.base_prefix and not any(is_within(prefix, path) for path in _SYSTEM)
    venv = prefix if is_own else None
    return Userland(tuple(parts), environment, sys.executable, tuple(sorted(interpreter)), venv)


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
