"""The guest's file system as data: entries of its own, and the mounts that go over them."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from ..errors import PolicyError
from ..shared import messages
from ..shared.trees import HIDDEN_NOTICE

Owner = Literal["root", "sandbox"]


@attrs.frozen(cache_hash=True)
class Entry:
    """A directory, file or link that the sandbox starts with."""

    path: str
    kind: Literal["directory", "file", "link"] = "directory"
    content: str = ""
    mode: int = 0o755
    owner: Owner = "root"

    def to_plain(self) -> messages.Entry:
        return {
            "path": self.path,
            "kind": self.kind,
            "content": self.content,
            "mode": self.mode,
            "owner": self.owner,
        }


@attrs.frozen(cache_hash=True)
class Bind:
    """A host path, with all that is mounted beneath it.

    `granted` marks what the policy asked for, rather than the system's own files. `as_sandbox` asks that
    the source's owner appear as the guest user. `again` means that an outer mount shows these files there.
    """

    path: str
    source: str
    is_directory: bool = True
    writable: bool = False
    granted: bool = False
    as_sandbox: bool = False
    device: bool = False
    again: bool = False


@attrs.frozen(cache_hash=True)
class Scratch:
    """A writable place on the sandbox's own storage. If `layered`, the image's files show through it."""

    path: str
    is_directory: bool = True
    mode: int = 0o755
    owner: Owner = "sandbox"
    layered: bool = False


@attrs.frozen(cache_hash=True)
class Mask:
    """A read-only stand-in for what lies beneath. It is empty, but a file that is `granted` says why."""

    path: str
    is_directory: bool = True
    granted: bool = False


AnyMount = Bind | Scratch | Mask


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """The directories above `path`, nearest first, without the root."""
    while (path := posixpath.dirname(path)) not in ("/", ""):
        yield path


@attrs.frozen(cache_hash=True)  # it is the key of several caches
class Layout:
    """Both tuples have parents first. Every mount has an entry to go on, and every entry its parents."""

    entries: tuple[Entry, ...]
    mounts: tuple[AnyMount, ...]

    @classmethod
    def of(cls, parts: Iterable[Entry | AnyMount]) -> Layout:
        """Complete and order `parts`. Of two mounts at one path, the later wins."""
        return cls._of(tuple(parts))

    @classmethod
    @functools.lru_cache(maxsize=16)  # most sandboxes are laid out like the last
    def _of(cls, parts: tuple[Entry | AnyMount, ...]) -> Layout:
        entries: dict[str, Entry] = {}
        mounts: dict[str, AnyMount] = {}
        for part in parts:
            if isinstance(part, Entry):
                entries.setdefault(part.path, part)
            else:
                mounts[part.path] = part
        for mount in mounts.values():
            entries[mount.path] = _mount_point(mount)
        for path in list(entries):
            for parent in ancestors(path):
                if parent not in entries:
                    entries[parent] = Entry(parent, owner=_owner_at(parent, mounts))
                elif entries[parent].kind != "directory":
                    raise PolicyError(
                        f"mounts: {path} cannot be made, because {parent} is a {entries[parent].kind} in the "
                        "sandbox. Choose another target."
                    )
                else:
                    break
        return cls(
            tuple(entries[path] for path in sorted(entries)), tuple(mounts[path] for path in sorted(mounts))
        )

    def text_of(self, path: str) -> str:
        """What a file of its own holds, or nothing."""
        return next((entry.content for entry in self.entries if entry.path == path), "")

    def mount_at(self, path: str) -> AnyMount | None:
        """The innermost mount that holds `path`."""
        return next((mount for mount in reversed(self.mounts) if is_within(path, mount.path)), None)


def _mount_point(mount: AnyMount) -> Entry:
    kind: Literal["directory", "file"] = "directory" if mount.is_directory else "file"
    if isinstance(mount, Scratch):
        return Entry(mount.path, kind, mode=mount.mode, owner=mount.owner)
    if isinstance(mount, Mask) and mount.granted and not mount.is_directory:
        return Entry(mount.path, kind, HIDDEN_NOTICE, mode=0o644)
    return Entry(mount.path, kind, mode=0o755 if mount.is_directory else 0o644)


def _owner_at(path: str, mounts: dict[str, AnyMount]) -> Owner:
    enclosing = next((mounts[parent] for parent in ancestors(path) if parent in mounts), None)
    return enclosing.owner if isinstance(enclosing, Scratch) else "root"
