"""The guest's /etc when it has the host's programs: our own files, and those of the host that are public."""

from __future__ import annotations

import functools
import glob
import os
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from ..host import etc_copy
from ..host.etc_copy import EtcCopy
from .host import host_userland, shown
from .layout import AnyMount, Bind, Entry, ancestors, is_within
from .skeleton import PRIVATE, skeleton

# Where the copy is when /etc has to be the sandbox's own.
_ASIDE = f"{PRIVATE}/etc"
# Public, but they would give the guest the host's time zone, and a login shell another PATH.
_UNWANTED = ("localtime", "profile")
# What programs need most, for a sandbox that cannot be given a copy.
_WITHOUT_COPY = (
    *("fonts", "matplotlibrc", "mime.types", "os-release", "protocols", "services", "ssl/certs"),
    *("java-*/jvm*.cfg", "java-*/logging.properties", "java-*/security"),
)
# A directory with more names than this is linked whole, since each link takes time and an inode.
_CROWDED = 64
_PAGE = 4096


def current_copy() -> EtcCopy | None:
    return etc_copy.current(_own()) if sys.platform == "linux" else None


@functools.cache
def _usual_parts() -> tuple[Entry | AnyMount, ...]:
    """What every sandbox has in /etc. The copy has the same, or a place to mount it on."""
    return tuple(part for part in (*skeleton(False), *host_userland().parts) if part.path.startswith("/etc/"))


@functools.cache
def _own() -> dict[str, str | Path | None]:
    """What the copy has in place of the host's."""
    own: dict[str, str | Path | None] = dict.fromkeys(_UNWANTED)
    # What only root is given would not work among the host's files of its kind.
    own |= {part.path.split("/")[2]: None for part in skeleton(True) if part.path.startswith("/etc/")}
    mounted = [part.path for part in _usual_parts() if not isinstance(part, Entry)]
    for part in _usual_parts():
        name = part.path.removeprefix("/etc/")
        if any(parent in mounted for parent in ancestors(part.path)):
            continue
        if isinstance(part, Entry):
            own[name] = Path(part.content) if part.kind == "link" else part.content
        else:
            own[f"{name}/" if part.is_directory else name] = ""
    return own


def with_etc(
    parts: list[Entry | AnyMount], copy: EtcCopy | None, targets: Collection[str], *, is_writable: bool
) -> list[Entry | AnyMount]:
    """Add the host's public files to the system's `parts`. `targets` are where the policy mounts things."""
    if copy is None:
        return [*parts, *without_copy()]
    inside = [part for part in parts if part.path.startswith("/etc/")]
    targets = [path for path in targets if is_within(path, "/etc")]
    if not (targets or is_writable) and tuple(inside) == _usual_parts():
        kept = (part for part in parts if not (isinstance(part, Entry) and part.path.startswith("/etc/")))
        return [*kept, Bind("/etc", copy.path)]
    taken = frozenset([*targets, *(part.path for part in inside)])
    return [*parts, Bind(_ASIDE, copy.path), *_linked(copy.path, taken, is_writable)]


@functools.cache
def without_copy() -> tuple[Entry | AnyMount, ...]:
    os.listdir("/etc")  # This raises if descriptors have run out, where glob's empty answer would be cached.
    parts = shown(path for pattern in _WITHOUT_COPY for path in glob.glob(f"/etc/{pattern}"))
    # A link may lead into /usr, which is there already.
    return tuple(part for part in parts if isinstance(part, Entry) or not is_within(part.path, "/usr"))


@functools.lru_cache(maxsize=8)
def _linked(copy: str, taken: frozenset[str], is_writable: bool) -> tuple[Entry, ...]:
    """Links to the copy's files, in directories of the sandbox's own wherever something may be added."""
    needed = {parent for path in taken for parent in ancestors(path)}

    def beneath(directory: str) -> Iterator[Entry]:
        for source in Path(copy + directory).iterdir():
            name = f"{directory}/{source.name}"
            path, status = f"/etc{name}", source.lstat()
            is_directory = stat.S_ISDIR(status.st_mode)
            if path in taken or (path in needed and not is_directory):
                continue
            if is_directory and (path in needed or (is_writable and len(os.listdir(source)) <= _CROWDED)):
                yield from beneath(name)
            elif is_writable and not directory and stat.S_ISREG(status.st_mode) and status.st_size <= _PAGE:
                # Root may want to add a line to one of these.
                yield Entry(path, "file", os.fsdecode(source.read_bytes()), stat.S_IMODE(status.st_mode))
            else:
                yield Entry(path, "link", _ASIDE + name)

    return () if "/etc" in taken else tuple(beneath(""))
