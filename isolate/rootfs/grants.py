"""The policy's mounts, as parts of the layout."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator

import attrs

from ..errors import PolicyError
from ..policy.mount import Mount, check_source
from .layout import AnyMount, Bind, Mask, Scratch, ancestors, is_within
from .skeleton import PRIVATE

_RESERVED = ("/proc", "/sys", "/dev", PRIVATE)


@attrs.frozen
class Grant:
    """A mount with its patterns matched against the host. The paths are relative to the source."""

    mount: Mount
    hidden: tuple[str, ...]
    protected: tuple[str, ...]

    @classmethod
    def of(cls, mount: Mount) -> Grant:
        check_source(mount)
        check_placement("mounts.target", mount.target)
        hidden = _outermost(_hidden(mount))
        protected = _outermost(_protected(mount)) if mount.mode != "ro" else ()
        return cls(mount, hidden, tuple(p for p in protected if not any(is_within(p, h) for h in hidden)))

    def parts(self) -> Iterator[AnyMount]:
        mode = self.mount.mode
        if mode == "copy":
            yield Scratch(self.mount.target, self.mount.source.is_dir())
        else:
            yield self._bind("", writable=mode == "rw")
        if mode == "rw":
            # A mount point cannot be renamed. Otherwise `mv .git x` would make room for new hooks.
            pinned = {parent for path in self.hidden + self.protected for parent in ancestors(path)}
            yield from (self._bind(path, writable=True) for path in pinned if not self._is_protected(path))
        yield from (self._bind(path, writable=False) for path in self.protected)
        for path in self.hidden:
            if mode != "copy" or self._is_protected(path):
                yield Mask(f"{self.mount.target}/{path}", (self.mount.source / path).is_dir())

    def _is_protected(self, path: str) -> bool:
        return any(is_within(path, protected) for protected in self.protected)

    def _bind(self, relative: str, *, writable: bool) -> Bind:
        source = self.mount.source / relative
        target = posixpath.normpath(f"{self.mount.target}/{relative}")
        return Bind(target, str(source), source.is_dir(), writable, granted=True, as_sandbox=True)


def check_placement(name: str, path: str) -> None:
    if path == "/" or any(is_within(path, reserved) for reserved in _RESERVED):
        raise PolicyError(f"{name}: {path} is the sandbox's own. Choose another path, such as /data.")


def _matches(mount: Mount, pattern: str) -> list[str]:
    literal = [pattern] if os.path.lexists(mount.source / pattern) else []
    if not glob.has_magic(pattern):
        return literal
    # Unlike `glob.glob`, this matches dotfiles and does not wander through links under `**`.
    try:
        return literal + [path.relative_to(mount.source).as_posix() for path in mount.source.glob(pattern)]
    except ValueError as error:
        raise PolicyError(f"mounts: {pattern!r} is not a valid pattern: {error}.") from None


def _hidden(mount: Mount) -> Iterator[str]:
    for pattern in mount.exclude:
        for match in _matches(mount, pattern):
            # To hide a link is to hide what it leads to. What lies outside the source is not shown anyway.
            real = type(mount.source)(os.path.realpath(mount.source / match))
            if real.exists() and mount.source in real.parents:
                yield real.relative_to(mount.source).as_posix()
            elif real == mount.source:
                raise PolicyError(f"mounts.exclude: {pattern!r} would hide all of {mount.source}.")


def _protected(mount: Mount) -> Iterator[str]:
    for pattern in mount.readonly:
        matches = _matches(mount, pattern)
        if not matches and not glob.has_magic(pattern):
            raise PolicyError(
                f"mounts.readonly: {mount.source / pattern} does not exist, so nothing would stop the "
                "sandbox from creating it. Create it first, or protect its parent."
            )
        for match in matches:
            if match == "." or os.path.realpath(mount.source / match) != str(mount.source / match):
                raise PolicyError(
                    f"mounts.readonly: {mount.source / match} is the source itself or goes through a link, "
                    "which the sandbox could replace. Protect the directory that holds it, or use mode='ro'."
                )
            yield match


def _outermost(paths: Iterable[str]) -> tuple[str, ...]:
    unique = set(paths)
    return tuple(sorted(path for path in unique if unique.isdisjoint(ancestors(path))))
