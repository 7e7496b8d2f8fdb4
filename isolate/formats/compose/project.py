"""The files of a project, put together: `.env`, `include`, `extends` and overrides."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs
from dotenv.parser import parse_stream

from ...errors import suggest
from .. import reading, variables
from ..place import Notes, Place, UnreadableError
from .folders import Folders
from .merging import merge, settled
from .nodes import Allowance, Node, Scope, parse

_OVERRIDES = [
    f"{stem}.override.{suffix}" for stem in ("compose", "docker-compose") for suffix in ("yml", "yaml")
]
_TOP_LEVEL = ("version", "name", "include", "services", "models", "networks", "volumes", "secrets", "configs")
# This also ends a circle of includes.
_MOST_INCLUDES = 100

Files = Sequence[tuple[str, str]]


@attrs.define
class Loader:
    """With `folders`, the project is read in order to be run."""

    notes: Notes
    folders: Folders | None = None
    _includes: int = 0
    _allowance: Allowance = attrs.Factory(Allowance)
    _bases: dict[tuple[str, int], Node] = attrs.Factory(dict)

    def load(
        self,
        files: Files,
        env: Mapping[str, str],
        env_files: Sequence[str],
        *,
        discovered: bool,
        directory: str | None = None,
    ) -> Node:
        """`discovered` means that the user named only the directory of the first file."""
        directory = os.path.dirname(files[0][0]) if directory is None else directory
        scope = self._scope(directory, env, [(path, reading.read(path)) for path in env_files])
        override = reading.first_in(directory, _OVERRIDES)
        if discovered and (listed := scope.variables.get("COMPOSE_FILE")):
            names = listed.split(scope.variables.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)
            paths = [os.path.normpath(os.path.join(directory, name)) for name in names]
            files = [*((path, self._read(path, "COMPOSE_FILE")) for path in paths), *files[1:]]
            scope = attrs.evolve(scope, directory=os.path.dirname(paths[0]))
        elif discovered and override:
            files = [files[0], (override, self._read(override, directory)), *files[1:]]
        elif override and not self.folders and override not in (os.path.normpath(name) for name, _ in files):
            message = "A plain `docker compose up` merges this file too. To include it, audit the directory."
            self.notes.note(Place(override), message)
        self.notes.target = " + ".join(name for name, _ in files)
        try:
            project = settled(self._combine(files, scope))
        except RecursionError:
            raise UnreadableError(files[0][0], "Its aliases or `extends` are nested too deeply.") from None
        if not project["services"].mapping():
            purpose = "start" if self.folders else "audit"
            raise UnreadableError(files[0][0], f"There are no `services`, so there is nothing to {purpose}.")
        return project

    def _read(self, path: str, named_at: str) -> str:
        return reading.read(self.folders.check(path, named_at) if self.folders else path, named_at)

    def _scope(self, directory: str, given: Mapping[str, str], env_files: Files) -> Scope:
        default = os.path.join(directory, ".env")
        # A directory of that name is a virtual environment.
        if not env_files and os.path.exists(default) and not os.path.isdir(default):
            env_files = [(default, self._read(default, directory or "."))]
        # Every shell sets these two, and that outranks a file.
        given = {"HOME": "~", "PWD": os.path.abspath(directory), **given}
        values = dict(given)
        scope = Scope(directory, values, self.notes, self.folders, self._allowance)
        for name, text in env_files:
            if not self.folders:
                self.notes.note(Place(name), "Variables were read from this file.")
            for key, value in env_entries(name, text, scope):
                if value is not None and key not in given:
                    values[key] = value
        return scope

    def _combine(self, files: Files, scope: Scope) -> Node:
        project = Node(None, Place(files[0][0]), scope)
        for name, text in files:
            for document in parse(name, text, scope):
                _check_top_level(document)
                for entry in document["include"].sequence():
                    project = merge(project, settled(self._include(entry)))
                if services := document["services"]:
                    extended = {key: self._extend(services, key, ()) for key in services.mapping()}
                    document = document.holding(document.mapping() | {"services": services.holding(extended)})
                project = merge(project, document)
        return project

    def _include(self, entry: Node) -> Node:
        self._includes += 1
        if self._includes > _MOST_INCLUDES:
            raise UnreadableError(entry.place, f"Over {_MOST_INCLUDES} includes. Does a file include itself?")
        if isinstance(entry.value, str):
            entry = entry.holding({"path": entry})
        files, env_files = (
            [node.file() for node in entry[key].one_or_more()] for key in ("path", "env_file")
        )
        if not files:
            raise UnreadableError(entry.place, "An include needs a `path`.")
        chosen = entry["project_directory"]
        directory = chosen.path() if chosen else os.path.dirname(files[0][0])
        return self._combine(files, self._scope(directory, entry.scope.variables, env_files))

    def _extend(self, services: Node, name: str, trail: tuple[tuple[str | None, str], ...]) -> Node:
        service = services[name]
        if not (extends := service["extends"]):
            return service
        step = service.place.file, name
        if step in trail:
            raise UnreadableError(extends.place, f"The service {name} extends itself. Break the circle.")
        if isinstance(extends.value, str):
            extends = extends.holding({"service": extends})
        if extends["file"]:
            services = self._services_in(extends["file"])
        if (parent := extends["service"].text()) not in services.mapping():
            problem = f"There is no service {parent!r} to extend. {suggest(parent, services.mapping())}"
            raise UnreadableError(extends.place, problem)
        return merge(settled(self._extend(services, parent, (*trail, step))), service, ("services", name))

    def _services_in(self, file: Node) -> Node:
        path = file.path()
        key = path, id(file.scope.variables)
        if key not in self._bases:
            scope = attrs.evolve(file.scope, directory=os.path.dirname(path))
            whole = Node(None, Place(path), scope)
            for document in parse(path, file.file()[1], scope):
                whole = merge(whole, document)
            self._bases[key] = whole["services"]
        return self._bases[key]


def env_entries(name: str, text: str, scope: Scope) -> Iterator[tuple[str, str | None]]:
    """The lines of an env file. Each is filled in from the scope's variables as they are by then."""
    for entry in parse_stream(io.StringIO(re.sub(r"(?m)^([ \t]*\w+): ", r"\1=", text))):
        source = entry.original.string
        place = Place(name, entry.original.line + source[: -len(source.lstrip())].count("\n"))
        if entry.error:
            raise UnreadableError(place, "Expected NAME=VALUE. Check the quotes.")
        scope.allowance.spend(place, values=1)
        if entry.key:
            yield entry.key, entry.value and _env_value(entry.key, entry.value, source, scope, place)


def _env_value(name: str, value: str, source: str, scope: Scope, place: Place) -> str:
    if "$" not in value or source.partition("=")[2].lstrip().startswith("'"):
        return value
    if scope.folders:
        return scope.filled_in(value.replace("\\$", "$$"), place)
    try:
        return variables.expand(value, scope.variables, place)
    except UnreadableError:
        return variables.unknown(name)  # Most often a password, which no finding depends on.


def _check_top_level(document: Node) -> None:
    if not isinstance(document.value, dict | None):
        raise UnreadableError(document.place, "This is neither a Compose file nor a Dockerfile.")
    for key, node in document.mapping().items():
        if key not in _TOP_LEVEL and not key.startswith("x-"):
            problem = f"{key!r} is not a top-level key of a Compose file. {suggest(key, _TOP_LEVEL)}"
            raise UnreadableError(node.place, problem)
