"""The caller's arguments, checked."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from .. import backends
from ..errors import PolicyError, printable
from ..formats import reading
from ..formats.dockerignore import Ignored
from ..formats.place import UnreadableError
from ..images.reference import Name, name_or_id
from ..images.registries import qualified
from ..images.resolution import checked_tag
from ..plan.layout import is_within
from ..policy import Limits, Policy, values
from ..policy.limits import as_default
from ..session.drivers.steps import Notify, Op

_DOCKERFILE_NAMES = ("Dockerfile", "dockerfile", "Containerfile")
_IGNORE_NAMES = (".dockerignore", ".containerignore")
_LARGEST_SECRET = 1 << 20
# A shorter one would be found by chance.
SHORTEST_SECRET = 8
# Well past what the reader takes, so that it can say so.
_LARGEST_TEXT = 4 << 20


@attrs.frozen
class Options:
    """`name` and `text` are the Dockerfile's. `policy` has the network and the limits."""

    context: str
    ignored: Ignored
    name: str
    text: str
    tags: list[str]
    args: Mapping[str, str]
    target: str | None
    backend: backends.Backend
    policy: Policy
    secrets: Mapping[str, bytes] = attrs.field(repr=False)
    contexts: Mapping[str, str | Path]
    labels: Mapping[str, str]
    cache: bool
    on_progress: Callable[[str], object] | None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """`given` has the arguments of `build`, by name."""
        spelled = os.path.expanduser(values.path("context", given["context"]))
        if not os.path.isdir(spelled):
            raise PolicyError(
                printable(f"context: {spelled} is not a directory. Give the Dockerfile's folder.")
            )
        name, text = _dockerfile(spelled, given["dockerfile"])
        tag, target = given["tag"] or (), given["target"]
        if not isinstance(target, str | None):
            raise PolicyError(f"target: expected a stage's name, not {target!r}.")
        on_progress = given["on_progress"]
        if on_progress is not None and not callable(on_progress):
            raise TypeError("on_progress must be a function that takes a line of text, such as print")
        return cls(
            os.path.realpath(spelled),
            ignored_in(spelled, os.path.abspath(f"{name}.dockerignore")),
            name,
            text,
            [str(checked_tag(one)) for one in ([tag] if isinstance(tag, str) else values.items("tag", tag))],
            values.environment("args", given["args"] or {}),
            target,
            backends.resolve(given["backend"]),
            Policy(network=given["network"], limits=given["limits"] or default_limits()),
            {key: _secret(key, value) for key, value in _named("secrets", given["secrets"])},
            {canonical(key): value for key, value in _named("contexts", given["contexts"])},
            values.environment("labels", given["labels"] or {}),
            values.flag("cache", given["cache"]),
            on_progress,
        )

    def masked(self, text: str) -> str:
        """Without secrets, as a log may keep it. Each line of one is looked for by itself."""
        lines = {line.strip() for value in self.secrets.values() for line in value.splitlines()}
        for line in sorted(lines, key=len, reverse=True):
            if len(line) >= SHORTEST_SECRET:
                text = text.replace(line.decode(errors="replace"), "***")
        return text

    def say(self, line: str) -> Op[None]:
        if self.on_progress:
            yield Notify(self.on_progress, printable(line))


def default_limits() -> Limits:
    """A sandbox's usual limits are too small for a compiler or a large install."""
    memory = max(2 << 30, min(8 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2))
    return Limits(
        memory=as_default(memory), disk=as_default(memory * 3 // 4), processes=as_default(4096), timeout=3600
    )


def canonical(name: str) -> str:
    """One spelling for `debian` and `docker.io/library/debian:latest`."""
    parsed = name_or_id(name)
    return str(qualified(parsed)) if isinstance(parsed, Name) else name


def ignored_in(directory: str, *preferred: str) -> Ignored:
    path = reading.first_in(directory, (*preferred, *_IGNORE_NAMES))
    if not path:
        return Ignored()
    # One beside a Dockerfile elsewhere has to stay in that folder.
    folder = (
        directory if is_within(os.path.abspath(path), os.path.abspath(directory)) else os.path.dirname(path)
    )
    return Ignored.parse(_read_within(path, folder), path)


def _read_within(path: str, context: str, named_at: str | None = None) -> str:
    """Whoever made a context chose its links. One of those may not pass off a file of the host's."""
    stays = is_within(reading.real_path(path) or "/", os.path.realpath(context))
    if not stays and is_within(os.path.abspath(path), os.path.abspath(context)):
        raise UnreadableError(path, "This link leads out of the context. Put a copy in its place.")
    return reading.read(path, named_at=named_at or context)


def _dockerfile(context: str, given: Any) -> tuple[str, str]:
    if hasattr(given, "read"):
        if not isinstance(text := given.read(_LARGEST_TEXT), str):
            raise PolicyError("dockerfile: open the file as text, or give its path.")
        return "<Dockerfile>", reading.read_stream(io.BytesIO(text.encode(errors="replace")), "<Dockerfile>")
    if given is not None:
        path = os.path.normpath(os.path.join(context, os.path.expanduser(values.path("dockerfile", given))))
    elif not (path := reading.first_in(context, _DOCKERFILE_NAMES) or ""):
        raise PolicyError(printable(f"dockerfile: there is no Dockerfile in {context}. Name the file."))
    return path, _read_within(path, context, "dockerfile")


def _named(setting: str, given: object) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise PolicyError(f"{setting}: expected names and values, such as {{'name': Path('somewhere')}}.")
    return list(given.items())


def _secret(name: str, value: object) -> bytes:
    if isinstance(value, os.PathLike):
        try:
            with open(os.path.expanduser(value), "rb") as file:
                value = file.read(_LARGEST_SECRET + 1)
        except OSError as error:
            raise PolicyError(f"secrets.{name}: cannot read {error.filename}: {error.strerror}.") from None
    if not isinstance(value, str | bytes) or len(value) > _LARGEST_SECRET:
        raise PolicyError(f"secrets.{name}: give text, bytes or a Path, of at most 1 MiB.")
    return os.fsencode(value)
