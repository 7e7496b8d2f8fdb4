"""COPY, ADD and WORKDIR. Their layers are written on the host, and nothing of the image's is run."""

from __future__ import annotations

import functools
import posixpath
import re
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack

import attrs
from e2b_dockerfile_utils import chomp_heredoc_content, parse_heredoc

from ..formats.dockerfile import Instruction
from ..formats.dockerignore import Ignored
from ..formats.place import UnreadableError
from ..images.draft import Draft
from ..images.image import Defect
from ..images.originals import Attributes
from ..images.packing import Item, LayerWriter
from ..session.drivers.steps import Op, offload
from . import accounts, archives
from .deadline import Deadline
from .destination import Destination, is_mode
from .download import download
from .scope import Scope
from .sources import Source, pinned
from .steps import Files, Steps
from .syntax import Flags

_URL = re.compile("https?://")


@attrs.frozen
class Selected:
    """One source. `name` is its name in the destination, if it is a file or keeps its parents."""

    name: str
    items: list[Item]
    unpacks: bool = False
    keeps_parents: bool = False


def make_workdir(scope: Scope, instruction: Instruction) -> Op[Files]:
    path, user = scope.config.absolute("."), scope.config.user

    def make(draft: Draft, writer: LayerWriter) -> Op[None]:
        if not Destination(draft.root, writer, None).is_directory(path):
            destination = Destination(draft.root, writer, accounts.owner(draft.root, user))
            yield from offload(lambda: destination.make_directory(path, int(time.time())))

    return (yield from scope.steps.after(scope.files, instruction, [path, user], make))


def copy(scope: Scope, instruction: Instruction) -> Op[Files]:
    with ExitStack() as downloads:
        return (yield from _Copy(scope, instruction, downloads).run())


class _Copy:
    def __init__(self, scope: Scope, instruction: Instruction, downloads: ExitStack) -> None:
        self._scope, self._instruction, self._downloads = scope, instruction, downloads
        self._deadline = Deadline(scope.steps.options.policy.limits.timeout)
        self._place = place = instruction.place
        self._expand = expand = scope.expander(place)
        self._flags = flags = Flags(instruction)
        self._owner, self._mode, self._checksum = (
            expand(flags.one(f)) for f in ("chown", "chmod", "checksum")
        )
        self._exclusions = [expand(pattern) for pattern in flags.all("exclude")]
        self._excluded = Ignored((place, pattern) for pattern in self._exclusions)
        self._written_target = expand(instruction.words[-1])
        self._target = scope.config.absolute(self._written_target)
        if self._mode and not is_mode(self._mode):
            raise UnreadableError(place, "--chmod takes a mode such as 755 or u=rwX,go=rX.")
        if instruction.heredocs and parse_heredoc(instruction.words[-1]):
            raise UnreadableError(place, "A heredoc cannot be the destination.")

    def run(self) -> Op[Files]:
        scope, flags = self._scope, self._flags
        self._origin = origin = yield from scope.origin(self._expand(flags.one("from")), self._place)
        documents = iter(self._instruction.heredocs)
        # What is not yet selected is read only if the step is not cached. Its text is enough for the key.
        sources: list[str | Selected] = []
        for word in self._instruction.words[:-1]:
            if self._instruction.heredocs and parse_heredoc(word) and (document := next(documents, None)):
                text = chomp_heredoc_content(document.content) if document.chomp else document.content
                text = self._expand.document(text) if document.expand else text
                sources.append(Selected(document.name, [file_of(text.encode(), Attributes(0, 0, 0o644))]))
            elif self._is_url(word := self._expand(word)):
                sources += [word] if self._checksum else (yield from self._fetch(word))
            elif isinstance(origin, Source):
                sources += yield from self._deadline.timed(functools.partial(self._select, origin, word))
            else:
                sources.append(word)
        self._check_checksum(sources)
        self._sources, digests = yield from self._deadline.timed(lambda: _pin(sources, self._deadline))
        inputs = [
            digests,
            origin.identity if isinstance(origin, Files) else None,
            [self._target, self._is_written_as_directory, self._owner, self._mode, self._checksum],
            [self._exclusions, flags.switch("parents"), flags.switch("unpack")],
        ]
        return (yield from scope.steps.after(scope.files, self._instruction, inputs, self._make))

    @property
    def _is_written_as_directory(self) -> bool:
        return posixpath.basename(self._written_target) in ("", ".", "..")

    def _is_url(self, source: str) -> bool:
        if _URL.match(source) and self._instruction.name == "COPY":
            raise UnreadableError(self._place, "COPY takes no URL. Use ADD.")
        return bool(_URL.match(source))

    def _check_checksum(self, sources: list[str | Selected]) -> None:
        if self._checksum and not re.fullmatch("sha256:[0-9a-f]{64}", self._checksum):
            raise UnreadableError(self._place, "Write --checksum=sha256: and 64 hexadecimal digits.")
        if self._checksum and (len(sources) != 1 or not isinstance(sources[0], str)):
            raise UnreadableError(self._place, "--checksum goes with one source, which is a URL.")

    def _fetch(self, url: str) -> Op[list[Selected]]:
        name, item = yield from download(self._scope.steps.options, url, self._checksum, self._downloads)
        return [Selected(name, [item], unpacks=bool(self._flags.switch("unpack")))]

    def _select(self, source: Source, pattern: str) -> list[Selected]:
        source = attrs.evolve(source, deadline=self._deadline)
        keeps_parents = bool(self._flags.switch("parents"))
        unpacks = self._instruction.name == "ADD" and self._flags.switch("unpack") is not False
        # With --parents, "/./" marks where the parents that are kept begin.
        before, pivot, _ = pattern.partition("/./")
        dropped = len([name for name in before.split("/") if name not in ("", ".")]) if pivot else 0
        selected = []
        for path in source.matches(pattern, self._place, deep=keeps_parents):
            items = source.items(path, self._excluded)
            name = "/".join(path.split("/")[1 + dropped :]) if keeps_parents else posixpath.basename(path)
            if items[0].kind != "directory" and posixpath.basename(path) in self._excluded:
                continue
            if keeps_parents:
                names = path.split("/")
                for depth in range(dropped + 2, len(names)):
                    parent = source.directory("/".join(names[:depth]))
                    selected.append(
                        Selected("/".join(names[1 + dropped : depth]), [parent], keeps_parents=True)
                    )
            selected.append(Selected(name, items, unpacks, keeps_parents))
        return selected

    def _make(self, draft: Draft, writer: LayerWriter) -> Op[None]:
        selected: list[Selected] = []
        for source in self._sources:
            if isinstance(source, Selected):
                selected.append(source)
            elif self._is_url(source):
                selected += yield from self._fetch(source)
            else:
                tree = yield from self._scope.steps.source_of(self._origin, draft)
                selected += yield from self._deadline.timed(functools.partial(self._select, tree, source))
        owner = accounts.owner(draft.root, self._owner) if self._owner else None
        destination = Destination(draft.root, writer, owner, self._mode, self._deadline)
        yield from self._deadline.timed(lambda: self._place_all(destination, selected))

    def _place_all(self, destination: Destination, selected: list[Selected]) -> None:
        target = self._target
        is_directory = self._is_written_as_directory or destination.is_directory(target)
        for source in selected:
            top = source.items[0]
            if source.keeps_parents:
                path = posixpath.join(target, source.name).rstrip("/")
                for item in source.items[not source.name :]:
                    destination.put(path + item.path, item)
            elif top.kind == "directory":
                destination.fill(target, source.items)
            elif source.unpacks and _unpack(top, destination, target, self._deadline):
                pass
            elif is_directory and source.name:
                destination.put(posixpath.join(target, source.name), top)
            elif is_directory:
                raise Defect("the URL ends in no file's name", "Name the file in the destination.")
            elif len(selected) == 1 or destination.is_directory(target):
                is_filled = destination.is_directory(target)
                destination.put(
                    posixpath.join(target, source.name) if is_filled else destination.real(target), top
                )
            else:
                raise Defect("there are several sources", "End the destination with `/`.")


def file_of(content: bytes, attributes: Attributes) -> Item:
    return Item("", "file", attributes, int(time.time()), len(content), content=lambda: [content])


def _pin(sources: Iterable[str | Selected], deadline: Deadline) -> tuple[list[str | Selected], list[object]]:
    kept: list[str | Selected] = []
    digests: list[object] = []
    for source in sources:
        if isinstance(source, str):
            kept.append(source)
            digests.append(source)
        else:
            items, digest = pinned(source.items, deadline)
            kept.append(attrs.evolve(source, items=items))
            digests.append([source.name, source.unpacks, digest])
    return kept, digests


def _unpack(item: Item, destination: Destination, target: str, deadline: Deadline) -> bool:
    """False if it is no archive."""
    chunks = deadline.each(item.content())
    if not archives.may_be_archive(first := next(chunks, b"")):
        return False
    with tempfile.TemporaryFile() as file:
        file.write(first)
        file.writelines(chunks)
        if found := archives.unpacked(file, deadline):
            destination.make_directory(target, item.modified)
            destination.fill(target, found)
    return found is not None


def directory_as_files(steps: Steps, instruction: Instruction, source: Source) -> Op[Files]:
    """For a FROM that `contexts` points at a directory."""
    items, digest = yield from offload(lambda: pinned(source.items("/")))

    def make(draft: Draft, writer: LayerWriter) -> Op[None]:
        yield from offload(lambda: Destination(draft.root, writer, None).fill("/", items))

    return (yield from steps.after(Files(None), instruction, digest, make))
