"""The files of a packed image, by the names that its manifests use."""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import stat
from typing import IO, Protocol

from .budget import Budget
from .image import Defect
from .streams import TarStream

_MAX_NAME = 512
_MAX_MEMBERS = 100_000


class Blobs(Protocol):
    def locate(self, name: str) -> str | None:
        """The host path of the file `name`, if there is one."""


class InDirectory:
    """An OCI layout, or with `flat` what skopeo downloads, where blobs lie at the top."""

    def __init__(self, path: str, *, flat: bool = False) -> None:
        self._path = os.path.realpath(path)
        self._flat = flat

    def locate(self, name: str) -> str | None:
        path = os.path.realpath(os.path.join(self._path, posixpath.basename(name) if self._flat else name))
        return path if path.startswith(f"{self._path}/") and os.path.exists(path) else None


class FromArchive:
    """An archive's files, copied into `work` under numbers: no name of the archive's becomes a path."""

    def __init__(self, file: IO[bytes], work: str) -> None:
        self._paths: dict[str, str] = {}
        self._links: dict[str, str] = {}
        stream = TarStream(file, Budget(), "the archive")
        for number, (member, content) in enumerate(stream.members()):
            if number > _MAX_MEMBERS or max(len(member.name), len(member.linkname)) > _MAX_NAME:
                raise not_an_image()
            name = posixpath.normpath(member.name)
            if member.isreg():
                self._paths[name] = f"{work}/{number}"
                with open(self._paths[name], "xb") as copy:
                    copy.writelines(content)
            elif member.issym() or member.islnk():  # `docker save` links a layer that occurs twice.
                base = posixpath.dirname(name) if member.issym() else ""
                self._links[name] = posixpath.normpath(posixpath.join(base, member.linkname))
        if not stream.was_terminated:
            raise Defect("the archive is truncated")
        stream.finish()

    def locate(self, name: str) -> str | None:
        name = posixpath.normpath(name)
        return self._paths.get(self._links.get(name, name))


def not_an_image() -> Defect:
    return Defect(
        "it is neither an OCI archive nor the output of `docker save`",
        "If it holds a root file system, unpack it and give the directory.",
    )


def open_regular(path: str) -> io.BufferedReader:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a FIFO would otherwise wait.
    except OSError as error:
        raise Defect(f"{path} cannot be read: {error.strerror}", "Check its permissions.") from error
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise Defect(f"{path} is not a regular file")
    return open(fd, "rb")


def open_blob(blobs: Blobs, name: str) -> io.BufferedReader:
    path = blobs.locate(name)
    if path is None:
        raise Defect(f"{name} is missing")
    return open_regular(path)


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def verify(what: str, expected: str, actual: str) -> None:
    if expected != actual:
        raise Defect(f"digest mismatch: {what} should be {expected}, but is {actual}")
