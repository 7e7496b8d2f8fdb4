"""A host file or directory, granted to the sandbox."""

from __future__ import annotations

import difflib
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import attrs

from ..errors import PolicyError
from . import values

Mode = Literal["ro", "copy", "rw"]
MODES = ("ro", "copy", "rw")

StrPath = str | os.PathLike[str]


@values.names_unknown_keywords
@attrs.frozen(init=False)
class Mount:
    """Show a host path inside the sandbox.

    Attributes:
        source: The host path. Links in it are resolved now, and none is followed later.
        target: Where it appears. The default is the source's own absolute path.
        mode: "ro" is live and read-only. "copy" is a writable copy taken at the start. "rw" reaches the host.
        exclude: Paths or glob patterns, relative to the source, to hide.
        readonly: Paths or glob patterns, relative to the source, to protect from change.
        allow_credentials: Needed to show a whole home directory, or credentials in it such as ~/.ssh.
    """

    source: Path
    target: str
    mode: Mode
    exclude: tuple[str, ...]
    readonly: tuple[str, ...]
    allow_credentials: bool

    def __init__(
        self,
        source: StrPath,
        target: StrPath | None = None,
        mode: Mode = "ro",
        exclude: Iterable[StrPath] = (),
        readonly: Iterable[StrPath] = (),
        *,
        allow_credentials: bool = False,
    ) -> None:
        spelled = os.path.expanduser(values.path("mounts.source", source))
        self.__attrs_init__(
            source=Path(os.path.realpath(spelled)),
            target=values.guest_path("mounts.target", os.path.abspath(spelled) if target is None else target),
            mode=values.choice("mounts.mode", mode, MODES),
            exclude=_patterns("mounts.exclude", exclude),
            readonly=_patterns("mounts.readonly", readonly),
            allow_credentials=values.flag("mounts.allow_credentials", allow_credentials),
        )


def _patterns(name: str, given: object) -> tuple[str, ...]:
    patterns = tuple(posixpath.normpath(values.path(name, item)) for item in values.items(name, given))
    for pattern in patterns:
        if pattern.split("/")[0] in ("", ".", ".."):
            raise PolicyError(f"{name}: {pattern!r} must lie beneath the source, and be relative to it.")
    return patterns


def check_source(mount: Mount) -> None:
    """Raise unless the source is a file or a directory."""
    source = mount.source
    if os.path.isdir(source):
        return
    if os.path.isfile(source):
        if mount.exclude or mount.readonly:
            raise PolicyError(f"mounts: {source} is a file, so it has nothing to exclude or protect.")
        return
    if os.path.exists(source) and source.is_socket():
        raise PolicyError(
            f"mounts: {source} is a socket, through which code could control the host. To offer a service, "
            "pass a function in `tools`."
        )
    if os.path.exists(source):
        raise PolicyError(f"mounts: {source} is neither a file nor a directory. A device goes in `devices`.")
    try:
        nearest = difflib.get_close_matches(source.name, os.listdir(source.parent), n=1)
    except OSError:
        nearest = []
    guess = f" Did you mean {source.parent / nearest[0]}?" if nearest else ""
    raise PolicyError(f"mounts: the source {source} does not exist, or you may not reach it.{guess}")
