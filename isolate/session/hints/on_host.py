"""What the host has. The guest chooses the question and a model may read the answer, so little is told.

Nothing here opens a file of the guest's choosing, connects anywhere, or imports anything. It all blocks.
"""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from ...host import caller
from ...linux.procfs import unescape
from ...plan.layout import ancestors, is_within

# What lies here would tell of the host's software, settings and users, and is seldom what anyone mounts.
_UNTOLD = (
    *("/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib32", "/lib64", "/proc", "/root", "/run"),
    *("/sbin", "/snap", "/sys", "/usr", "/var"),
)
_SECRET = re.compile(
    r"secret|credential|passw|token(?!i)|(^|[^a-z])(api)?keys?($|[^a-z])|id_(rsa|dsa|ecdsa|ed25519)|\.pem$",
    re.IGNORECASE,
)
_MOUNT = re.compile(r"^\S+ (\S+) (\S+) ", re.MULTILINE)
_DEVICE = re.compile(r"/dev/(kvm|fuse|kfd|net/tun|nvidia[\w-]+|dri/\w+|video\d+|tty(USB|ACM)\d+)")
_LISTENING, _FIRST_UNPRIVILEGED_PORT = "0A", 1024
_MOST_LINKS, _LONGEST_PATH = 8, 300


def looks_secret(name: str) -> bool:
    return _SECRET.search(name) is not None


def _may_look() -> bool:
    return sys.platform == "linux" and not caller.is_remote.get()


def working_directory() -> str:
    try:
        return "/" if caller.is_remote.get() else os.getcwd()
    except OSError:
        return "/"


def has(path: str) -> bool:
    """Whether the host has this ordinary file or directory. False where it may not be told."""
    if not _may_look() or len(path) > _LONGEST_PATH or not path.isprintable():
        return False
    own = [working_directory(), os.path.expanduser("~"), tempfile.gettempdir()]
    own = [place for place in own if place == "/root" or place not in ("/", *_UNTOLD)]
    try:
        kinds = {unescape(point): kind for point, kind in _MOUNT.findall(_read("/proc/self/mounts"))}
        for _ in range(_MOST_LINKS):
            path = "/" + posixpath.normpath(path).lstrip("/")
            if not _may_tell(path, own):
                return False
            for step in [*reversed(list(ancestors(path))), path]:
                if step not in kinds and _mounts_on_demand(step, kinds):
                    return False
                mode = os.lstat(step).st_mode
                if stat.S_ISLNK(mode):
                    path = posixpath.join(posixpath.dirname(step), os.readlink(step)) + path[len(step) :]
                    break
            else:
                return stat.S_ISREG(mode) or stat.S_ISDIR(mode)
    except OSError:
        pass
    return False


def _may_tell(path: str, own: list[str]) -> bool:
    is_hidden = any(name.startswith(".") and name != ".git" for name in path.split("/"))
    is_system = path == "/" or any(is_within(path, place) for place in _UNTOLD)
    top = max((place for place in own if is_within(path, place)), key=len, default="")
    return not is_hidden and not looks_secret(path[len(top) :]) and bool(top or not is_system)


def _mounts_on_demand(path: str, kinds: dict[str, str]) -> bool:
    """To look up a name there may make the host connect to a server of that name."""
    return next((kinds[above] for above in ancestors(path) if above in kinds), "") in ("autofs", "afs")


def _read(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes())


def has_device(path: str) -> bool:
    return _may_look() and _DEVICE.fullmatch(path) is not None and Path(path).is_char_device()


def has_variable(name: str) -> bool:
    return name in os.environ and not caller.is_remote.get()


def program(name: str) -> str | None:
    """Where the caller's PATH has it."""
    is_plain = re.fullmatch(r"\w[\w.+-]{0,63}", name, re.ASCII)
    return shutil.which(name) if is_plain and not caller.is_remote.get() else None


def has_own_module(name: str) -> bool:
    """Whether the caller could import it from elsewhere than the installed packages."""
    if caller.is_remote.get():
        return False
    # Any other finder may run code when it is asked.
    editable = [each for each in sys.meta_path if each.__module__.startswith("__editable__")]
    specs = [PathFinder.find_spec(name), *(finder.find_spec(name, None) for finder in editable)]
    return any(spec and spec.has_location and "-packages/" not in str(spec.origin) for spec in specs)


def callers_listener(ports: Iterable[int]) -> int | None:
    """The first of these on which the caller's own user listens."""
    if not _may_look():
        return None
    listening = set()
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        for row in map(str.split, _read(table).splitlines()[1:]):
            if row[3] == _LISTENING and int(row[7]) == os.geteuid():
                listening.add(int(row[1].rpartition(":")[2], 16))
    return next((port for port in ports if port in listening and port >= _FIRST_UNPRIVILEGED_PORT), None)
