"""Reading files as people save them, and only so much of them."""

from __future__ import annotations

import codecs
import contextlib
import os
import stat
from collections.abc import Iterable
from typing import IO

from .place import Place, UnreadableError

_LARGEST = 2**20


def read(path: str, named_at: Place | str | None = None) -> str:
    """`named_at` is what led to a file that the user did not name, which may not be a pipe or a device."""
    prefix = f"{named_at}: " if named_at else ""
    try:
        if named_at and not stat.S_ISREG(os.stat(path).st_mode):
            raise UnreadableError(named_at, f"{path} is not a regular file.")
        with open(path, "rb") as file:
            return read_stream(file, path)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UnreadableError(prefix + path, f"{reason}. Check the path and its permissions.") from None


def read_stream(file: IO[bytes], name: str) -> str:
    data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise UnreadableError(name, "This is over 1 MiB. Name a Dockerfile or a Compose file.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment in a legacy encoding changes no finding.
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace").replace("\r\n", "\n")
    if "\0" in text:
        raise UnreadableError(name, "This is not text. Save it as UTF-8.")
    return text


def first_in(directory: str, names: Iterable[str]) -> str | None:
    paths = (os.path.normpath(os.path.join(directory, name)) for name in names)
    return next(filter(os.path.lexists, paths), None)


def real_path(path: str) -> str | None:
    """Where an untrusted path of the host leads. `None` if its links cannot be followed to their end.

    `realpath` gives up in silence at a loop, or at a very long path, and its result may then still lead on.
    """
    real = os.path.realpath(path)
    if os.path.realpath(real) != real:
        return None
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if not os.path.lexists(real) or not os.path.samestat(found, os.lstat(real)):
            return None
    return real
