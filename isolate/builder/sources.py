"""What COPY and mounts read: a context on the host, or the tree of an image or a stage."""

from __future__ import annotations

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack

import attrs

from ..formats import reading
from ..formats.dockerignore import Ignored, has_wildcard, name_matcher
from ..formats.place import Place
from ..images.image import Defect
from ..images.originals import Attributes
from ..images.packing import Item, walk
from ..plan.as_built import real_path
from ..plan.layout import is_within
from ..shared import trees
from .deadline import NO_DEADLINE, Deadline

_MOST_MATCHES = 1_000_000


@attrs.frozen
class Source:
    """Only a context has `ignored`. An image's links lead to its own files. A context's may not leave it."""

    root: str
    owners: Mapping[str, Attributes] = attrs.Factory(dict)
    ignored: Ignored | None = None
    deadline: Deadline = NO_DEADLINE

    def checked(self, path: str) -> str:
        """As an absolute path in the tree."""
        if self.ignored is not None and posixpath.normpath(path.lstrip("/")).split("/")[0] == "..":
            raise _outside(path)
        return posixpath.normpath("/" + path.lstrip("/"))

    def matches(self, pattern: str, place: Place, *, deep: bool = False) -> list[str]:
        """The absolute paths that a source names. If `deep`, `**` stands for any number of directories."""
        if not has_wildcard(path := self.checked(pattern)):
            return [path]
        found, seen, previous = ["/"], 0, ""
        for name in path[1:].split("/"):
            if has_wildcard(previous):  # only a link that is named is followed to a directory
                found = [path for path in found if not self._is_link(path)]
            previous = name
            if deep and name == "**":
                found = sorted({posixpath.join(top, *path) for top in found for path in self._beneath(top)})
                continue
            matcher, before, found = name_matcher(name, place), found, []
            for directory in before:
                if (seen := seen + len(names := self._names(directory))) > _MOST_MATCHES:
                    raise Defect(f"{pattern[:200]!r} searches too many files", "Narrow it.")
                found += (
                    posixpath.join(directory, each) for each in self.deadline.each(names) if matcher(each)
                )
        return [path for path in found if not self._is_hidden(path)]

    def items(self, path: str, excluded: Ignored | None = None) -> list[Item]:
        """What is at `path`, then all beneath it, with paths from there on. A link at `path` is followed."""
        real = self._real(path)
        start = len(real.rstrip("/"))

        def hides(found: str, test: Callable[[Ignored, str], bool]) -> bool:
            self.deadline.check()
            return bool(self.ignored and test(self.ignored, found)) or bool(
                excluded and test(excluded, found[start:])
            )

        items = []
        if os.path.lexists(self.root + real) and not self._is_hidden(path):
            found = walk(self.root, real, self.owners, lambda at: hides(at, Ignored.with_all_beneath))
            items = list(_without(found, lambda at: hides(at, Ignored.__contains__)))
        if not items:
            if self.ignored is None:
                raise Defect(f"there is no {path[:200]!r} in the image or stage", "Check the path.")
            if os.path.lexists(self.root + real):
                raise Defect(f"{path[1:200]!r} is left out by .dockerignore", "Take it out of that file.")
            raise Defect(f"there is no {path[1:200]!r} in the context {self.root}", "Check the path.")
        return [item._replace(path=item.path[start:].rstrip("/")) for item in items]

    def directory(self, path: str) -> Item:
        """Without what is in it."""
        return next(walk(self.root, self._real(path), self.owners))._replace(path="")

    def _is_link(self, path: str) -> bool:
        directory, name = posixpath.split(path)
        return os.path.islink(f"{self.root}{self._real(directory)}/{name}")

    def _is_hidden(self, path: str) -> bool:
        self.deadline.check()
        return self.ignored is not None and self.ignored.with_all_beneath(path)

    def _real(self, path: str) -> str:
        if self.ignored is None:
            return real_path(self.root, path)
        # What is then read by this path is reached without following a link, so a swap gains nothing.
        if not (real := reading.real_path(self.root + path)) or not is_within(real, self.root):
            raise _outside(path[1:])
        return real[len(self.root.rstrip("/")) :] or "/"

    def _names(self, directory: str) -> list[str]:
        if self._is_hidden(directory) or not os.path.isdir(self.root + (real := self._real(directory))):
            return []
        with ExitStack() as opened:
            opened.callback(os.close, parent := trees.reach(self.root + real))
            opened.callback(os.close, fd := trees.open_to_list(".", parent))
            return sorted(os.listdir(fd))

    def _beneath(self, top: str) -> Iterator[list[str]]:
        if self._names(top):
            yield from (item.path.split("/") for item in self.items(top))


def _outside(path: str) -> Defect:
    return Defect(f"{path[:200]!r} leads out of the context", "Move it in, or name its folder in `contexts`.")


def _without(items: Iterable[Item], is_hidden: Callable[[str], bool]) -> Iterator[Item]:
    """A hidden directory stays if something in it does."""
    waiting: list[Item] = []
    for item in items:
        waiting = [parent for parent in waiting if is_within(item.path, parent.path)]
        if not is_hidden(item.path):
            yield from (*waiting, item)
            waiting = []
        elif item.kind == "directory":
            waiting.append(item)


def pinned(items: Iterable[Item], deadline: Deadline = NO_DEADLINE) -> tuple[list[Item], str]:
    """The items, which now fail if their content changes, and a digest of them. Times are no part of it."""
    whole, kept = hashlib.sha256(), []
    groups: dict[tuple[int, int], int] = {}
    for item in deadline.each(items):
        digest = _digest(deadline.each(item.content())) if item.kind == "file" else ""
        group = groups.setdefault(item.inode, len(groups)) if item.inode else None
        whole.update(ascii((item.path, item.kind, *item.attributes, item.target, group, digest)).encode())
        kept.append(item._replace(content=_Pinned(item, digest)) if digest else item)
    return kept, whole.hexdigest()


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


@attrs.frozen
class _Pinned:
    """Or a layer with the new content would be cached under the key of the old."""

    item: Item
    digest: str

    def __call__(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in self.item.content():
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != self.digest:
            raise Defect("a file of the context changed during the build", "Build again.")
