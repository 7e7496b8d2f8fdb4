"""A whole project, read and checked before anything is built or started."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml

from ..errors import suggest
from ..formats import reading
from ..formats.compose.folders import Folders
from ..formats.compose.keys import FILE_NAMES
from ..formats.compose.nodes import Node
from ..formats.compose.project import Loader
from ..formats.place import Place, UnreadableError, one_line
from ..host import caller
from ..policy.mount import StrPath
from . import keys, values
from .errors import RefusedError
from .networks import Attachment
from .service import Grant, Service, dependencies

_MOST_SERVICES = 64
_MOST_NOTES = 50


@attrs.define
class _Notes:
    target: str = ""
    lines: dict[str, None] = attrs.Factory(dict)

    def note(self, place: Place, message: str) -> None:
        if len(self.lines) < _MOST_NOTES:
            self.lines[one_line(f"{place}: {message}")] = None


@attrs.frozen
class Project:
    """`defined` has the services that no profile has switched on too."""

    node: Node
    services: Mapping[str, Service]
    defined: Collection[str]


def read(
    sources: Sequence[StrPath | Mapping[str, Any]],
    *,
    directory: StrPath | None,
    variables: Mapping[str, str],
    readable: Sequence[StrPath],
    profiles: Sequence[str],
    grant_for: Callable[[str], Grant],
) -> Project:
    """What is accepted, but does not do all that it would with an engine, gets a warning."""
    notes = _Notes()
    try:
        node = _load(sources, directory, variables, readable, notes)
        project = Project(node, _services(node, profiles, grant_for), node["services"].mapping().keys())
    except UnreadableError as error:
        raise RefusedError(str(error)) from None
    for line in notes.lines:
        caller.warn(line)
    return project


def _load(
    sources: Sequence[StrPath | Mapping[str, Any]],
    directory: StrPath | None,
    variables: Mapping[str, str],
    readable: Sequence[StrPath],
    notes: _Notes,
) -> Node:
    first = os.path.abspath("<mapping>" if isinstance(sources[0], Mapping) else sources[0])
    is_folder = os.path.isdir(first)
    own = os.path.abspath(directory or (first if is_folder else os.path.dirname(first)))
    folders = Folders(Path(own).resolve(), tuple(Path(path).expanduser().resolve() for path in readable))
    if is_folder:
        if not (found := reading.first_in(first, FILE_NAMES)):
            raise UnreadableError(first, f"There is no Compose file here. Name one, or add {FILE_NAMES[0]}.")
        files = [
            (found, reading.read(attrs.evolve(folders, own=Path(first).resolve()).check(found, first), first))
        ]
    else:
        files = [_text(sources[0])]
    files += map(_text, sources[1:])
    return Loader(notes, folders).load(files, variables, (), discovered=is_folder, directory=own)


def _text(source: StrPath | Mapping[str, Any]) -> tuple[str, str]:
    if not isinstance(source, Mapping):
        return os.path.abspath(source), reading.read(os.path.abspath(source))
    try:
        return "<mapping>", yaml.safe_dump(dict(source), sort_keys=False)
    except yaml.YAMLError as error:
        problem = f"It can hold only dicts, lists, text and numbers, not {type(error.args[-1]).__name__}."
        raise UnreadableError("<mapping>", problem) from None


def _services(
    project: Node, profiles: Sequence[str], grant_for: Callable[[str], Grant]
) -> dict[str, Service]:
    active = {*profiles, *filter(None, project.scope.variables.get("COMPOSE_PROFILES", "").split(","))}
    nodes = {
        name: node
        for name, node in project["services"].mapping().items()
        if not (wanted := set(map(Node.text, node["profiles"].one_or_more())))
        or wanted & active
        or "*" in active
    }
    if not 0 < len(nodes) <= _MOST_SERVICES:
        problem = f"{len(nodes)} are switched on. A stack has from 1 to {_MOST_SERVICES}: check `profiles`."
        values.refuse(project["services"], "services", problem)
    grants = {name: grant_for(name) for name in nodes}
    if refusals := [each for name, node in nodes.items() for each in keys.check(node, grants[name].policy)]:
        raise RefusedError("\n".join(dict.fromkeys(map(str, refusals[:_MOST_NOTES]))))
    _check_order(nodes)
    attachments = {name: Attachment.of(name, node, project) for name, node in nodes.items()}
    return {name: Service.of(name, project, grants[name], attachments) for name in nodes}


def _check_order(nodes: Mapping[str, Node]) -> None:
    order = graphlib.TopologicalSorter[str]()
    for name, node in nodes.items():
        for dependency in dependencies(node):
            if dependency.is_required and dependency.name not in nodes:
                problem = f"No service {dependency.name!r} is switched on. {suggest(dependency.name, nodes)}"
                values.refuse(dependency.node, "depends_on", problem)
            order.add(name, dependency.name)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        problem = f"{' needs '.join(circle)}, so none can start. Break the circle."
        values.refuse(nodes[circle[0]]["depends_on"], "depends_on", problem)
