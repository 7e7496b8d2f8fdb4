"""Getting an image out of Docker or Podman, and having one of them pull it."""

from __future__ import annotations

import re

from ..host.engine import Engine
from . import progress
from .budget import Budget
from .image import Defect
from .reference import Name
from .registries import pull_failure, qualified


def image_id(engine: Engine, reference: str) -> str | None:
    from docker.errors import NotFound

    with engine.trying_to(f"look for {reference}"):
        try:
            found = str(engine.api.inspect_image(reference)["Id"])  # type: ignore[no-untyped-call]
        except NotFound:
            return None
    # It becomes part of a path.
    if not (match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", found)):
        raise Defect(f"the engine gives it the invalid id {found[:80]!r}")
    return f"sha256:{match[1]}"


def save(engine: Engine, image: str, path: str) -> None:
    budget = Budget()
    with open(path, "xb") as file, engine.trying_to(f"export {image}"):
        for chunk in engine.api.get_image(image):
            budget.spend(len(chunk))
            file.write(chunk)


def pull(engine: Engine, name: Name) -> None:
    from docker.credentials import StoreError
    from docker.errors import APIError, DockerException

    progress.say(f"Pulling {name} with {engine.kind}")
    with engine.trying_to(f"pull {name}"):
        try:
            for event in engine.api.pull(str(qualified(name)), stream=True, decode=True):
                # The API has deprecated "error", and is to leave it empty or out.
                if reason := (event.get("errorDetail") or {}).get("message") or event.get("error"):
                    raise pull_failure(name, engine.kind, str(reason))
                if event.get("status") == "Download complete":
                    progress.say(f"Downloaded {event.get('id')}")
        except APIError as error:
            raise pull_failure(name, engine.kind, str(error.explanation)) from error
        except DockerException as error:  # The SDK, and not the engine, runs the credential helper.
            if isinstance(error.__cause__ or error.__context__, StoreError):
                raise pull_failure(name, engine.kind, str(error.__cause__ or error.__context__)) from error
            raise
