"""YAML as a tree whose every value knows its line, and the variables and directory that it is read with."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import yaml

from .. import reading, variables
from ..place import Notes, Place, UnreadableError
from .folders import Folders
from .interpolation import interpolate

RESET, OVERRIDE = "!reset", "!override"
_NULLS = ("", "~", "null", "Null", "NULL")
_DEEPEST = 64
_MOST_VALUES = 200_000
_LARGEST_PROJECT, _VALUE_COST = 32 << 20, 64
# Compose's parser is a port of libyaml, which unlike the pure Python one takes a tab as a space.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@attrs.define
class Allowance:
    """What reading a whole project may cost. An alias, a variable or a file can be used many times."""

    left: int = _LARGEST_PROJECT

    def spend(self, place: Place, *, characters: int = 0, values: int = 0) -> None:
        self.left -= characters + values * _VALUE_COST
        if self.left < 0:
            raise UnreadableError(
                place,
                f"With its aliases, variables and files written out, the project is over "
                f"{_LARGEST_PROJECT >> 20} MiB. Repeat less.",
            )


@attrs.frozen
class Scope:
    """A project with `folders` is to be run, and may read only those. Any other is only looked at."""

    directory: str
    variables: Mapping[str, str]
    notes: Notes
    folders: Folders | None = None
    allowance: Allowance = attrs.Factory(Allowance)

    def filled_in(self, word: str, place: Place) -> str:
        text = interpolate(word, self.variables, place, self.notes)
        self.allowance.spend(place, characters=len(text), values=word.count("$"))
        return text


@attrs.frozen(eq=False)
class Node:
    """Scalars stay text, as their type depends on their key. What is absent has the value `None`."""

    value: str | list[Node] | dict[str, Node] | None
    place: Place
    scope: Scope
    tag: str | None = None
    # Of a literal block, which keeps its lines.
    first_line: int | None = None

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> Node:
        return self.mapping().get(key, Node(None, self.place, self.scope))

    def holding(self, value: str | list[Node] | dict[str, Node] | None) -> Node:
        return attrs.evolve(self, value=value)

    def mapping(self) -> dict[str, Node]:
        if isinstance(self.value, dict | None):
            return self.value or {}
        raise UnreadableError(self.place, "Expected `key: value` lines here. Check the indentation.")

    def sequence(self) -> list[Node]:
        if isinstance(self.value, list | None):
            return [item for item in self.value or () if item]
        raise UnreadableError(self.place, "Expected a list here. Begin each entry with `- `.")

    def one_or_more(self) -> list[Node]:
        return [self] if isinstance(self.value, str) else self.sequence()

    def text(self) -> str:
        """With its variables filled in. That happens this late so that only those which matter are needed."""
        if not isinstance(self.value, str | None):
            raise UnreadableError(self.place, "Expected a single value here. Quote it if it has `: ` in it.")
        self.scope.allowance.spend(self.place, characters=len(word := self.value or ""))
        if "$" not in word:
            return word
        if self.scope.folders:
            return self.scope.filled_in(word, self.place)
        for name in variables.defaulted(word, self.scope.variables):
            self.scope.notes.note(self.place, f"{name} was taken to be unset. To set it, use --env.")
        return variables.expand(word, self.scope.variables, self.place)

    def path(self) -> str:
        """A file or directory that the reader cannot do without."""
        if self.scope.folders:
            if is_remote(self.text()):
                raise UnreadableError(self.place, f"{self.text()} is not fetched. Put a copy in the project.")
            self.scope.folders.check(self.host_path(), self.place)
            return self.host_path()
        if names := ", ".join(variables.missing(text := self.text())):
            raise UnreadableError(self.place, f"This path depends on {names}. Give the value with --env.")
        if is_remote(text):
            raise UnreadableError(
                self.place, f"{text} is not fetched. Audit `docker compose config` instead."
            )
        return os.path.normpath(os.path.join(self.scope.directory, text))

    def file(self) -> tuple[str, str]:
        """The path and the text of the file that this names."""
        text = reading.read(path := self.path(), self.place)
        self.scope.allowance.spend(self.place, characters=len(text), values=1 + text.count("\n"))
        return path, text

    def host_path(self) -> str:
        """Not yet checked. A file that was written on Windows may separate its folders by backslashes."""
        if "\0" in (text := self.text().replace("\\", "/")):
            raise UnreadableError(self.place, "A path cannot hold a NUL character.")
        return os.path.normpath(os.path.join(self.scope.directory, os.path.expanduser(text)))


def is_remote(path: str) -> bool:
    return "://" in path or path.startswith(("git@", "github.com/"))


def parse(name: str, text: str, scope: Scope) -> list[Node]:
    """The documents of a file. No tag constructs anything."""
    try:
        events = yaml.parse(text, _LOADER)
        builder = _Builder(name, scope, events)
        return [builder.build(next(events)) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        problem = f"This is not valid YAML: {error.problem}. {_advice(text, line)}"
        raise UnreadableError(Place(name, line), problem) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UnreadableError(name, f"This is not valid YAML: {str(error).splitlines()[0]}.") from None


def _advice(text: str, line: int | None) -> str:
    # The parser often notices only on the next line.
    near = text.split("\n")[max(line - 2, 0) : line] if line else []
    if any("\t" in each or "\xa0" in each for each in near):
        return "Replace the tabs or non-breaking spaces here with plain spaces."
    return "Check the quotes and the indentation, and remove what is not YAML."


@attrs.define
class _Builder:
    name: str
    scope: Scope
    events: Iterator[Any]
    anchors: dict[str, tuple[Node, int]] = attrs.Factory(dict)
    # With every alias written out, since a few lines of them can stand for billions.
    values: int = 0

    def build(self, event: Any, depth: int = 0) -> Node:
        place, before = Place(self.name, event.start_mark.line + 1), self.values
        if depth > _DEEPEST or self.values > _MOST_VALUES:
            raise UnreadableError(place, "The file is nested too deeply, or its aliases make it too large.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise UnreadableError(place, f"No anchor &{event.anchor} is complete above this line.")
            node, size = self.anchors[event.anchor or ""]
            self.values += size
            return node
        self.scope.allowance.spend(place, values=1)
        # Long text counts for more, since each of its aliases may be copied.
        self.values += 1 + len(getattr(event, "value", "")) // _VALUE_COST
        node = Node(self._value(event, depth + 1), place, self.scope, event.tag)
        if event.tag == RESET:
            node = node.holding(None)
        elif getattr(event, "style", None) == "|":
            node = attrs.evolve(node, first_line=event.start_mark.line + 2)
        elif event.tag == "tag:yaml.org,2002:binary":
            raise UnreadableError(place, "Write this value as text, not as !!binary.")
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before
        return node

    def _value(self, event: Any, depth: int) -> str | list[Node] | dict[str, Node] | None:
        if isinstance(event, yaml.ScalarEvent):
            return None if not event.style and event.value in _NULLS else str(event.value)
        children = []
        while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
            children.append(self.build(child, depth))
        return children if isinstance(event, yaml.SequenceStartEvent) else _mapping(children)


def _mapping(children: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise UnreadableError(key.place, "A key has to be text. If this is a template, render it first.")
        if key.value in own:
            raise UnreadableError(key.place, f"{key.value!r} is set twice. Keep one.")
        # A block begins on the line after its key, and the key is where a reader would look.
        own[key.value] = value if isinstance(value.value, str) else attrs.evolve(value, place=key.place)
    inherited: dict[str, Node] = {}
    if merged := own.pop("<<", None):
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            inherited = source.mapping() | inherited
    return inherited | own
