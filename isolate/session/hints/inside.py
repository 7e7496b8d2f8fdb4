"""Runs in the sandbox, as the user whose call failed. It changes nothing, and imports nothing of ours.

Each function returns a list of text, which the host trusts no more than the code's own output.
"""

from __future__ import annotations

import errno
import os
import stat
import sys

_MOST_DIRECTORIES = 200


def places(*paths: str) -> list[str]:
    """For each path: what it leads to, its state, and who owns it or else the nearest directory above."""
    told = []
    for path in paths:
        real = nearest = os.path.realpath(path)
        while not os.path.exists(nearest) and nearest != "/":
            nearest = os.path.dirname(nearest)
        owner = os.stat(nearest).st_uid
        told += [real, _state(real), "user" if owner == os.geteuid() else "other" if owner else "root"]
    return told


def _state(path: str) -> str:
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        if error.errno != errno.EACCES:
            return "missing"
        return "shut" if os.access(path, os.R_OK) else "closed"  # by the wall, or by a mode
    return "open"


def nearly_full(*paths: str) -> list[str]:
    sizes = ((path, os.statvfs(path)) for path in paths)
    return [path for path, size in sizes if size.f_bavail * size.f_frsize < 1 << 20]


def newest_pid() -> list[str]:
    return [str(os.getpid())]


def _names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def modules(workdir: str, name: str) -> list[str]:
    """Those that are installed, and `name` if it lies anywhere near the top of the workdir."""
    found = [entry for path in sys.path for entry in _names_in(path)]
    found = [entry for entry in found if entry.partition(".")[0] != name]  # another Python may lack it
    waiting = [workdir]
    for directory in waiting:
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name in (name, f"{name}.py"):
                        return [name]
                    if entry.is_dir() and entry.name[0] != "." and len(waiting) < _MOST_DIRECTORIES:
                        waiting.append(entry.path)
        except OSError:
            continue
    return sorted({entry.partition(".")[0] for entry in found if "-" not in entry.partition(".")[0]})
