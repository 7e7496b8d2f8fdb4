"""The policy's mounts, as parts of the layout."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from ..errors import PolicyError
from ..policy.mount import Mount, check_source
from .hard_links import other_names
from .host import callers_code
from .layout import AnyMount, Bind, Layout, Mask, Scratch, ancestors, is_within
from .patterns import doubt, matches
from .sensitive_paths import check_reach, sockets_to_mask
from .skeleton import PRIVATE

_RESERVED = ("/proc", "/sys", "/dev", PRIVATE)
# Each is a mount of the kernel's, and the time of a start grows faster than their number.
MOST_MOUNT_POINTS = 2000


@attrs.frozen
class Grant:
    """A mount with its patterns matched against the host. The paths are relative to the source.

    Attributes:
        doubts: What the caller should be warned of.
    """

    mount: Mount
    hidden: tuple[str, ...]
    protected: tuple[str, ...]
    doubts: tuple[str, ...] = ()

    @classmethod
    def of(cls, mount: Mount, outer: Iterable[Grant] = (), *, search: bool = True) -> Grant:
        """`outer` are the grants above this one.

        Without `search` no tree is walked, so the result serves only to refuse a bad mount early.
        """
        check_source(mount)
        check_placement("mounts.target", mount.target)
        excluded = _matched(mount.source, mount.exclude, search)
        readonly = _matched(mount.source, mount.readonly if mount.mode != "ro" else (), search)
        hidden, protected = set(_hidden(mount, excluded)), set(_protected(mount, readonly))
        for grant in outer:
            # A second look at the same files must not undo what the first one hides or protects.
            if grant.host_path(mount.target) == str(mount.source):
                hidden.update(_beneath(mount.source, (grant.mount.source / p for p in grant.hidden)))
                protected.update(_beneath(mount.source, (grant.mount.source / p for p in grant.protected)))
        if mount.mode == "rw":
            protected.update(_beneath(mount.source, callers_code()))
        if search or not any(map(glob.has_magic, mount.exclude)):
            check_reach(mount, hidden)
        doubts: list[str] = []
        if search:
            hidden.update(other_names(mount.source, _outermost(hidden)))
            hidden.update(list(sockets_to_mask(mount, hidden)))
            doubts += (
                *_doubts("exclude", mount.source, excluded),
                *_doubts("readonly", mount.source, readonly),
            )
        shown = (path for path in protected if hidden.isdisjoint((path, *ancestors(path))))
        return cls(mount, _outermost(hidden), _outermost(shown) if mount.mode != "ro" else (), tuple(doubts))

    def host_path(self, path: str) -> str | None:
        """Where on the host a guest path comes from, if it lies in this mount."""
        target = self.mount.target
        return str(self.mount.source / path[len(target) + 1 :]) if is_within(path, target) else None

    def parts(self) -> Iterator[AnyMount]:
        mode = self.mount.mode
        if mode == "copy":
            yield Scratch(self.mount.target, self.mount.source.is_dir())
        else:
            yield self._bind("", writable=mode == "rw")
        yield from (self._bind(path, writable=False) for path in self.protected)
        protected = set(self.protected)
        for path in self.hidden:
            if mode != "copy" or not protected.isdisjoint((path, *ancestors(path))):
                yield Mask(f"{self.mount.target}/{path}", (self.mount.source / path).is_dir(), granted=True)

    def _bind(self, relative: str, *, writable: bool) -> Bind:
        source = self.mount.source / relative
        target = posixpath.normpath(f"{self.mount.target}/{relative}")
        is_again = bool(relative) and self.mount.mode != "copy"
        return Bind(target, str(source), source.is_dir(), writable, True, as_sandbox=True, again=is_again)


def grants_of(mounts: Iterable[Mount], *, search: bool) -> tuple[Grant, ...]:
    """Outer ones first."""
    grants: list[Grant] = []
    for mount in sorted(mounts, key=lambda mount: mount.target):
        grants.append(Grant.of(mount, grants, search=search))
    _check_count(grants)
    return tuple(grants)


def _check_count(grants: list[Grant]) -> None:
    count = 0
    for grant in grants:
        paths = {*grant.protected, *(grant.hidden if grant.mount.mode != "copy" else ())}
        if grant.mount.mode == "rw":
            paths |= {parent for path in paths for parent in ancestors(path)}
        elif grant.mount.mode == "copy" and paths:
            paths |= {path for path in grant.hidden if not paths.isdisjoint(ancestors(path))}
        count += len(paths)
        if count > MOST_MOUNT_POINTS:
            raise PolicyError(
                f"mounts: with {grant.mount.source}, `exclude` and `readonly` need {count:,} mount points, "
                f"and the limit is {MOST_MOUNT_POINTS:,}. Each match takes one, and in an 'rw' mount so does "
                "each directory above it. Name a few directories instead, or use mode='copy', where "
                "`exclude` has no limit."
            )


def pins(layout: Layout) -> Iterator[Bind]:
    """Make a mount point, which cannot be renamed, of each directory that leads to a mount in an "rw" one.

    Otherwise `mv .git x` would make room for new hooks.
    """
    by_path = {mount.path: mount for mount in layout.mounts}
    for mount in layout.mounts:
        above = list(ancestors(mount.path))
        outer = next((by_path[path] for path in above if path in by_path), None)
        if not isinstance(outer, Bind) or not outer.granted:
            continue
        _check_mount_point(mount, outer.source + mount.path[len(outer.path) :])
        for path in above[: above.index(outer.path)] if outer.writable else ():
            yield attrs.evolve(outer, path=path, source=outer.source + path[len(outer.path) :], again=True)


def _check_mount_point(mount: AnyMount, on_host: str) -> None:
    kind, is_kind = ("directory", os.path.isdir) if mount.is_directory else ("file", os.path.isfile)
    # A mask may also go over a socket or a FIFO.
    if os.path.realpath(on_host) != on_host or not (is_kind(on_host) or isinstance(mount, Mask)):
        raise PolicyError(
            f"mounts: {mount.path} lies inside another mount, so {on_host} has to be a {kind}, with no link "
            "on the way to it. Create it, or choose another target."
        )


def check_placement(name: str, path: str) -> None:
    if path == "/" or any(is_within(path, reserved) for reserved in _RESERVED):
        raise PolicyError(f"{name}: {path} is the sandbox's own. Choose another path, such as /data.")


def _beneath(source: Path, paths: Iterable[str | Path]) -> Iterator[str]:
    prefix = os.path.join(source, "")
    return (path[len(prefix) :].replace(os.sep, "/") for path in map(str, paths) if path.startswith(prefix))


def _matched(source: Path, patterns: Iterable[str], search: bool) -> dict[str, set[str]]:
    return {
        pattern: matches(source, pattern) for pattern in patterns if search or not glob.has_magic(pattern)
    }


def _doubts(setting: str, source: Path, matched: dict[str, set[str]]) -> Iterator[str]:
    for pattern, found in matched.items():
        if why := doubt(source, pattern, found):
            yield f"mounts.{setting}: {pattern!r} {why}"


def _hidden(mount: Mount, matched: dict[str, set[str]]) -> Iterator[str]:
    for pattern, found in matched.items():
        for match in found:
            # To hide a link is to hide what it leads to. What lies outside the source is not shown anyway.
            real = os.path.realpath(mount.source / match)
            if real == str(mount.source):
                raise PolicyError(f"mounts.exclude: {pattern!r} would hide all of {mount.source}.")
            if os.path.exists(real):
                yield from _beneath(mount.source, [real])


def _protected(mount: Mount, matched: dict[str, set[str]]) -> Iterator[str]:
    for pattern, found in matched.items():
        if not found and not glob.has_magic(pattern):
            raise PolicyError(
                f"mounts.readonly: {mount.source / pattern} does not exist, so nothing would stop the "
                "sandbox from creating it. Create it first, or protect its parent."
            )
        for match in found:
            if not match or os.path.realpath(mount.source / match) != str(mount.source / match):
                raise PolicyError(
                    f"mounts.readonly: {mount.source / match} is the source itself or goes through a link, "
                    "which the sandbox could replace. Protect the directory that holds it, or use mode='ro'."
                )
            yield match


def _outermost(paths: Iterable[str]) -> tuple[str, ...]:
    unique = set(paths)
    return tuple(sorted(path for path in unique if unique.isdisjoint(ancestors(path))))
