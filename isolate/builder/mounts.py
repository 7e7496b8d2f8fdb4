"""The mounts of one RUN. None shows the guest a path of the caller's.

One that can be written is an empty "copy" mount, which is filled over the stream, so that its files keep
their owners and a secret touches no file of the host's. A read-only one shows a private copy.
"""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import attrs

from ..formats.place import Place
from ..host import leftovers
from ..images.budget import Budget
from ..images.draft import Draft
from ..images.image import Defect
from ..images.layers import unpack_stream
from ..images.originals import Attributes
from ..images.packing import Item, LayerWriter
from ..images.streams import TarStream
from ..images.tree import Tree
from ..plan.as_built import real_path
from ..plan.layout import is_within
from ..policy import Mount
from ..session.drivers.steps import Op, offload
from . import archives
from .accounts import MOST_ID
from .copying import file_of
from .scope import Scope
from .sources import Source, pinned
from .steps import Files
from .syntax import boolean, number

# What a mount's top is called in an archive of it, since it may be a file.
TOP = "/mount"


@attrs.define
class StepMount:
    """`items` are its first files, with paths from its top on. A cache mount has its key in `cache`."""

    target: str
    items: Iterable[Item]
    is_directory: bool = True
    is_writable: bool = True
    cache: str = ""


class Mounts:
    """Each is declared, which gives its part of the step's key. They are prepared only if the step runs."""

    def __init__(self, scope: Scope, place: Place) -> None:
        self._scope, self._place = scope, place
        self._declared: list[tuple[dict[str, str], Files | list[Item] | None]] = []
        self.env: dict[str, str] = {}
        self.secrets: dict[str, bytes] = {}
        self.prepared: list[StepMount] = []
        # By a cache mount's key, the directory of this build's turn at it.
        self.turns: dict[str, str] = {}

    def declare(self, options: dict[str, str]) -> Op[object]:
        kind, content, identity = options["type"], None, None
        if kind == "secret":
            return [options, self._declare_secret(options)]
        if kind == "bind" or options.get("from"):
            origin = yield from self._scope.origin(options.get("from", ""), self._place)
            if isinstance(origin, Files):
                self._declared.append((options, origin))
                return [options, origin.identity]
            content, identity = yield from offload(lambda: pinned(_items_of(origin, options)))
        self._declared.append((options, content))
        return [options, identity]

    def add_file(self, target: str, content: bytes, attributes: Attributes) -> None:
        self._declared.append(({"type": "file", "target": target}, [file_of(content, attributes)]))

    def prepare(self, draft: Draft, held: ExitStack) -> Op[list[Mount]]:
        """What to give the sandbox's policy."""
        keys = [self._cache_key(options) for options, _ in self._declared]
        for key in sorted(set(filter(None, keys))):  # in one order, so that no two builds wait for each other
            self.turns[key] = yield from self._scope.steps.take_turn(key, held)
        targets = [real_path(draft.root, self._scope.config.absolute(o["target"])) for o, _ in self._declared]
        for (options, content), target, key in zip(self._declared, targets, keys, strict=True):
            items: Iterable[Item] | None
            if isinstance(content, Files):
                source = yield from self._scope.steps.source_of(content, draft)
                items = yield from offload(functools.partial(_set_aside, source, options, held))
            else:
                items = content
            self.prepared.append(self._mount(options, items, target, key, held))
        self.prepared.sort(key=lambda mount: mount.target)
        folder = held.enter_context(leftovers.temporary_directory(tempfile.gettempdir())) if keys else ""
        return (yield from offload(lambda: list(self._on_host(folder))))

    def _declare_secret(self, options: dict[str, str]) -> bool:
        name = options.get("id") or options.get("source") or posixpath.basename(options["target"])
        if (value := self._scope.steps.options.secrets.get(name)) is None:
            if boolean(options.get("required", "false"), self._place):
                raise Defect(
                    f"the secret {name[:100]!r} is required", "Give it in `secrets`, or with --secret."
                )
            return False
        self.secrets[name] = value
        if variable := options.get("env"):
            self.env[variable] = os.fsdecode(value)
        if options.get("target") or not variable:
            target = options.get("target") or f"/run/secrets/{posixpath.basename(name)}"
            self.add_file(target, value, self._attributes(options, "400"))
        return True

    def _attributes(self, options: dict[str, str], mode: str) -> Attributes:
        uid, gid = (number(options.get(key, "0"), 10, MOST_ID, key, self._place) for key in ("uid", "gid"))
        return Attributes(uid, gid, number(options.get("mode", mode), 8, 0o7777, "mode", self._place))

    def _cache_key(self, options: dict[str, str]) -> str:
        """One context cannot read or poison another's cache mounts."""
        if options["type"] != "cache":
            return ""
        name = options.get("id") or self._scope.config.absolute(options["target"])
        steps = self._scope.steps
        return steps.key("mount", steps.options.context, name, self._attributes(options, "755"))

    def _mount(
        self, options: dict[str, str], content: Iterable[Item] | None, target: str, key: str, held: ExitStack
    ) -> StepMount:
        kind, steps = options["type"], self._scope.steps
        is_writable = boolean(options.get("rw", str(kind != "bind")), self._place)
        if "ro" in options:
            is_writable = not boolean(options["ro"], self._place)
        if key and (kept := steps.cache.find(key, held) if steps.options.cache else None):
            content = _read(kept.file)
        items = iter(content or [Item("", "directory", self._attributes(options, "755" if key else "1777"))])
        top = next(items)
        if key and top.kind != "directory":
            raise Defect("the source of a cache mount is not a directory", "Name one.")
        return StepMount(target, itertools.chain([top], items), top.kind == "directory", is_writable, key)

    def _on_host(self, folder: str) -> Iterator[Mount]:
        for index, mount in enumerate(self.prepared):
            path = Path(folder, str(index))
            if mount.is_writable:
                (path.mkdir if mount.is_directory else path.touch)()
                yield Mount(path, mount.target, "copy")
                continue
            inner = (m for m in self.prepared if m is not mount and is_within(m.target, mount.target))
            points = (
                Item(m.target[len(mount.target) :], "directory" if m.is_directory else "file") for m in inner
            )
            with Tree(str(path), Budget()) as tree, tempfile.TemporaryFile() as file:
                _write(file, itertools.chain(mount.items, points))
                file.seek(0)
                unpack_stream(TarStream(file, Budget(), "a mount"), tree)
                tree.finish()
            # A guest wrote a cache mount's archive, and `Mount` would follow the link on the host.
            if os.path.islink(top := f"{path}{TOP}"):
                raise Defect(
                    f"the mount at {mount.target[:200]!r} has become a link", "Build without the cache."
                )
            yield Mount(top, mount.target, "ro")


def _items_of(source: Source, options: dict[str, str]) -> list[Item]:
    return source.items(source.checked(options.get("source", "/")))


def _set_aside(source: Source, options: dict[str, str], held: ExitStack) -> Iterator[Item]:
    """A stage's tree holds only until the next is asked for, and moves while a step runs in it."""
    file = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    _write(file, _items_of(source, options))
    return _read(file)


def _write(file: IO[bytes], items: Iterable[Item]) -> None:
    writer = LayerWriter(file)
    for item in items:
        writer.add(item._replace(path=TOP + item.path, target=TOP * (item.kind == "hardlink") + item.target))
    writer.finish()


def _read(file: IO[bytes]) -> Iterator[Item]:
    for item in archives.items(file):
        target = item.target.removeprefix(TOP) if item.kind == "hardlink" else item.target
        yield item._replace(path=item.path.removeprefix(TOP), target=target)
