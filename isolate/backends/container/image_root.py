"""On a remote engine: carries the image's files over into the root that the agent builds.

One overlay of the whole would be simpler, but the kernel refuses that where it would uncover what the
engine has mounted over. So a directory with such a mount beneath it, or a part of ours, is taken apart.
"""

from __future__ import annotations

import errno
import os
import stat

from ...guest.confine import SANDBOX_ID
from ...linux import mounts
from ...shared import accounts, libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from ...shared.messages import Entry
    from ..support.messages import ContainerOrders

_LEFT_OUT = ("/proc", "/sys", "/dev", "/.isolate")
_ORIGINAL_WORKDIR = "/.isolate/workdir"
_LAYERS = "/.isolate/layers"
_LARGEST_COPIED = 1024 * 1024


class ImageRoot:
    """Making one adds to `orders`. `finish` follows once they have been carried out."""

    def __init__(self, orders: ContainerOrders) -> None:
        assert orders["image"]
        self._image = orders["image"]
        self._tree = self._image["tree"]  # where its files are; empty if they are the container's root
        self._writable = orders["writable_root"]
        self._entries = {entry["path"]: entry for entry in orders["entries"]}
        self._steps = {step["path"]: step for step in orders["mounts"]}
        self._layered: list[str] = []
        with open("/proc/self/mountinfo", "rb") as file:
            points = {
                os.fsdecode(line.split()[4].decode("unicode_escape").encode("latin-1")) for line in file
            }
        points = {point[len(self._tree) :] for point in points if point.startswith(f"{self._tree}/")}
        self._above_mounts = {point[:at] for point in points for at in range(len(point)) if point[at] == "/"}
        self._injected = points - set(self._image["volumes"])
        self._take_apart("")
        orders["entries"] = [self._entries[path] for path in sorted(self._entries)]
        orders["mounts"] = [self._steps[path] for path in sorted(self._steps)]

    def _take_apart(self, directory: str) -> None:
        source = f"{self._tree}{directory}/"
        for name in os.listdir(source) if os.access(source, os.R_OK | os.X_OK) else ():
            path = f"{directory}/{name}"
            if path in self._entries and self._entries[path]["kind"] == "file":
                self._merge(self._entries[path])
            elif path in _LEFT_OUT or path in self._injected:
                continue
            elif path in self._entries:
                self._share(path)
            else:
                self._take(path)

    def _merge(self, entry: Entry) -> None:
        source = self._tree + entry["path"]
        # A link could lead to a secret that the engine has added.
        if entry["path"] in accounts.MERGED and stat.S_ISREG(os.lstat(source).st_mode):
            with open(source, "rb") as file:
                theirs = os.fsdecode(file.read(_LARGEST_COPIED))
            entry["content"] = accounts.merge(entry["path"], entry["content"], theirs)

    def _share(self, path: str) -> None:
        """Both the image and the layout have `path`."""
        if os.path.islink(self._tree + path):
            if any(f"{placed}/".startswith(f"{path}/") for placed in self._image["placed"]):
                raise libc.at_step(
                    "reach path", OSError(errno.ELOOP, f"mount on {path}: it is a link in the image")
                )
        elif not os.path.isdir(self._tree + path) or self._entries[path]["kind"] != "directory":
            return
        elif path == self._image["workdir"]:
            self._add("/.isolate", "directory", 0o755)
            self._add(_ORIGINAL_WORKDIR, "directory", 0o755)
            self._bind(_ORIGINAL_WORKDIR, path)
            import shutil  # noqa: F401 - now, since in the new root it would be the image's
        elif path not in self._image["fresh"]:
            self._take_apart(path)

    def _take(self, path: str) -> None:
        status = os.lstat(source := self._tree + path)
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            self._add(path, "link", mode, os.readlink(source))
        elif stat.S_ISDIR(status.st_mode):
            self._add(path, "directory", mode | 0o700)
            if path in self._above_mounts:
                self._take_apart(path)
            else:
                self._bind(path, path)
                self._layered += [path] * self._writable
        elif stat.S_ISREG(status.st_mode) and self._writable and status.st_size <= _LARGEST_COPIED:
            with open(source, "rb") as file:
                self._add(path, "file", mode, os.fsdecode(file.read()))
        elif stat.S_ISREG(status.st_mode):
            self._add(path, "file", mode)
            self._bind(path, path)

    def _add(
        self, path: str, kind: Literal["directory", "file", "link"], mode: int, content: str = ""
    ) -> None:
        self._entries[path] = {"path": path, "kind": kind, "mode": mode, "content": content, "owner": "root"}

    def _bind(self, path: str, source: str) -> None:
        self._steps[path] = {
            "kind": "host",
            "path": path,
            "source": self._tree + source,
            "writable": False,
            "device": False,
        }

    def finish(self) -> None:
        for number, path in enumerate(self._layered):
            _add_layer(path, f"{_LAYERS}/{number}")
        if _ORIGINAL_WORKDIR in self._steps:
            self._copy_workdir()

    def _copy_workdir(self) -> None:
        """A layer would keep the image's owners, and the guest user is seldom one of them."""
        import shutil

        workdir = self._image["workdir"]
        assert workdir

        def covered(directory: str, names: list[str]) -> list[str]:
            inside = workdir + directory[len(_ORIGINAL_WORKDIR) :]
            return [name for name in names if f"{inside}/{name}" in self._image["fresh"]]

        try:
            shutil.copytree(_ORIGINAL_WORKDIR, workdir, symlinks=True, ignore=covered, dirs_exist_ok=True)
        except shutil.Error as error:
            raise OSError(errno.EIO, f"copy {workdir} from the image: {error.args[0][0][2]}") from None
        libc.detach(_ORIGINAL_WORKDIR)
        for directory, _, files in os.walk(workdir) if self._writable else ():
            for path in directory, *(f"{directory}/{name}" for name in files):
                os.lchown(path, SANDBOX_ID, SANDBOX_ID)


def _add_layer(path: str, layer: str) -> None:
    """Make a directory writable, on the sandbox's own storage."""
    os.makedirs(f"{layer}/upper")
    status = os.stat(path)
    os.chown(f"{layer}/upper", status.st_uid, status.st_gid)
    os.chmod(f"{layer}/upper", stat.S_IMODE(status.st_mode))
    flags = mounts.MS_NOSUID | mounts.MS_NODEV
    libc.mount_overlay(
        path, lower=path, upper=f"{layer}/upper", work=f"{layer}/work", flags=flags, userxattr=True
    )
