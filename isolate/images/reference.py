"""What a reference means. Its spelling decides, so that a stray file cannot stand in for an image."""

from __future__ import annotations

import hashlib
import os
import re
import stat

import attrs

from ..errors import PolicyError

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst")
_ID = r"(?:sha256:)?([0-9a-f]{64}|[0-9a-f]{12})"
_HOST = r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_NAME = rf"({_WORD}(?:/{_WORD})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?"


@attrs.frozen
class Name:
    """An image in a registry or an engine. `version` is ":tag" or "@digest"."""

    host: str
    repository: str
    version: str

    def __str__(self) -> str:
        return f"{self.host}{'/' if self.host else ''}{self.repository}{self.version}"


@attrs.frozen
class Id:
    """An engine's image id, whole or short."""

    digits: str

    def __str__(self) -> str:
        return f"sha256:{self.digits}" if len(self.digits) == 64 else self.digits


@attrs.frozen
class Archive:
    """An archive or an OCI layout directory. `stamp` changes when it does."""

    path: str
    is_directory: bool
    stamp: str

    def __str__(self) -> str:
        return self.path


@attrs.frozen
class RootDirectory:
    path: str

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(b'directory:' + os.fsencode(self.path)).hexdigest()}"


Cacheable = Name | Id | Archive


def parse(reference: str | os.PathLike[str]) -> Cacheable | RootDirectory:
    if isinstance(reference, os.PathLike):
        return _at_path(os.fspath(reference))
    if not isinstance(reference, str):
        raise PolicyError(f"image: expected a name or a path, not {type(reference).__name__}.")
    if is_path(reference):
        return _at_path(reference)
    name = _name(reference)
    if name is None:
        raise PolicyError(
            f"image: {reference!r} is not a valid reference. Write a lower-case name like 'python:3.13' or "
            "'registry.example.com/team/app@sha256:...', or a path that starts with '/' or './'."
        )
    if ":" not in reference and os.path.lexists(reference):
        raise PolicyError(
            f"image: {reference!r} could be a name or a path. Write './{reference}' or '{reference}:latest'."
        )
    return name


def name_or_id(text: str) -> Name | Id | None:
    """For text that may not name a file of the host, such as a Dockerfile's."""
    return None if is_path(text) else _name(text)


def is_path(text: str) -> bool:
    return text.startswith((".", "~")) or os.path.isabs(text) or text.endswith(_ARCHIVE_SUFFIXES)


def _name(text: str) -> Name | Id | None:
    if match := re.fullmatch(_ID, text):
        return Id(match[1])
    host, slash, rest = text.partition("/")
    if not (slash and ("." in host or ":" in host or host == "localhost")):
        host, rest = "", text
    match = re.fullmatch(_NAME, rest, re.ASCII)
    if not match or (host and not re.fullmatch(_HOST, host)):
        return None
    repository, tag, digest = match.groups()
    return Name(host, repository, f"@{digest}" if digest else f":{tag or 'latest'}")


def _at_path(text: str) -> Archive | RootDirectory:
    try:
        path = os.path.abspath(os.path.expanduser(text))
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return Archive(path, False, _stamp(status))
        if os.path.isfile(os.path.join(path, "oci-layout")):
            return Archive(path, True, _stamp(os.stat(os.path.join(path, "index.json"))))
    except OSError as error:
        raise PolicyError(
            f"image: {error.filename!r} cannot be read: {error.strerror}. Check the path."
        ) from error
    except ValueError as error:
        raise PolicyError(f"image: {text!r} is not a valid path: {error}.") from error
    if not stat.S_ISDIR(status.st_mode):
        raise PolicyError(f"image: {text!r} is not a file or a directory. Save the image to a file.")
    path = os.path.realpath(path)
    if path == "/":
        raise PolicyError(
            "image: '/' would show the guest every file of the host. Leave `image` out instead."
        )
    return RootDirectory(path)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"
