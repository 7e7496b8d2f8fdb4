"""Putting a root into the engine."""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import posixpath
import re
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import IO

import attrs

from ...errors import BackendUnavailableError, PolicyError, UnsupportedError, printable
from ...host.engine import Engine
from ...images import export, resolve
from ...images.image import Defect
from ...images.reference import Archive, Name, RootDirectory, parse
from ...images.resolution import is_only_here
from ...plan.layout import Entry

# The digit is the version of what these images hold.
_REPOSITORY = "localhost/isolate-v1"
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_KINDS = {"directory": tarfile.DIRTYPE, "file": tarfile.REGTYPE, "link": tarfile.SYMTYPE}


@attrs.frozen
class EngineImage:
    name: str
    env: Mapping[str, str]
    volumes: Sequence[str] = ()


def name_for(digest: str) -> str:
    return f"{_REPOSITORY}:{digest.removeprefix('sha256:')[:32]}"


def architecture(engine: Engine) -> str:
    """As the kernel names it. Podman gives Go's name."""
    name = str(engine.info.get("Architecture"))
    if name not in _ARCHITECTURES:
        raise BackendUnavailableError(f"The engine runs on {printable(name)}.", "Use x86-64 or arm64.")
    return _ARCHITECTURES[name]


def obtain(engine: Engine, reference: str, cleanup: ExitStack) -> EngineImage:
    """Have the engine pull a name that it lacks. An archive or a directory is sent to it."""
    parsed = parse(reference)
    if isinstance(parsed, Archive | RootDirectory) or (isinstance(parsed, Name) and is_only_here(parsed)):
        return _send(engine, reference, cleanup)
    try:
        found = export.image_id(engine, str(parsed))
        if found is None and is_only_here(parsed):
            return _send(engine, reference, cleanup)
        if found is None and isinstance(parsed, Name):
            export.pull(engine, parsed)
            found = export.image_id(engine, str(parsed))
        if found is None:
            raise Defect(f"the engine at {engine.url} has no such image", "Build or load it there.")
    except Defect as defect:
        raise PolicyError(printable(f"image: {parsed}: {defect}")) from defect
    with engine.trying_to(f"describe {parsed}"):
        facts = engine.api.inspect_image(found)  # type: ignore[no-untyped-call]
    if _ARCHITECTURES.get(facts["Architecture"]) != architecture(engine):
        raise UnsupportedError(
            f"image: it is built for {printable(facts['Architecture'])}, but the engine's architecture is "
            f"{architecture(engine)}. Use or build an image for that."
        )
    config = facts.get("Config") or {}
    env = dict(setting.partition("=")[::2] for setting in config.get("Env") or ())
    return EngineImage(found, env, [posixpath.normpath(path) for path in config.get("Volumes") or ()])


def _send(engine: Engine, reference: str, cleanup: ExitStack) -> EngineImage:
    """By way of the cache, which checks an archive and reads formats that not every engine does."""
    if os.name != "posix":
        raise UnsupportedError(
            f"image: this system cannot unpack {reference}. `docker load` it, and give its name."
        )
    image = resolve(reference, cleanup)
    if image.cached and export.image_id(engine, name := name_for(image.digest)):
        return EngineImage(name, image.env)
    with tempfile.TemporaryFile() as file:
        try:
            with tarfile.open(fileobj=file, mode="w") as archive:
                archive.add(image.root, ".", filter=_as_root)
        except OSError as error:
            raise PolicyError(
                printable(f"image: {reference} cannot be packed for the engine: {error}.")
            ) from error
        file.seek(0)
        # A directory may have changed since the last start, so it goes by its content.
        name = name_for(image.digest if image.cached else hashlib.file_digest(file, "sha256").hexdigest())
        file.seek(0)
        add(engine, file, name)
    return EngineImage(name, image.env)


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return None if member.isdev() else member


def of_entries(engine: Engine, entries: tuple[Entry, ...]) -> str:
    """A few kilobytes of links and mount points. It stays in the engine, for every later sandbox."""
    archive = _archive(entries)
    name = name_for(hashlib.sha256(archive).hexdigest())
    add(engine, io.BytesIO(archive), name)
    return name


def add(engine: Engine, archive: IO[bytes], name: str) -> None:
    """Make an image of one tar archive, unless it is there. Podman would drop a tag that came with it."""
    if export.image_id(engine, name):
        return
    with engine.trying_to(f"import {name}"):
        said = engine.api.import_image_from_data(archive)
        events = [json.loads(line) for line in said.splitlines() if line.strip()]
        found = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", events[-1].get("status", "") if events else "")
        if not found:
            raise BackendUnavailableError(
                f"The engine did not import {name}: {printable(said[-500:])}", "Check that its disk has room."
            )
        engine.api.tag(found[1], _REPOSITORY, name.partition(":")[2], force=True)


@functools.cache
def _archive(entries: tuple[Entry, ...]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for entry in entries:
            member = tarfile.TarInfo(entry.path.lstrip("/"))
            member.type, member.mode = _KINDS[entry.kind], entry.mode
            content = os.fsencode(entry.content) if entry.kind == "file" else b""
            member.size, member.linkname = len(content), entry.content if entry.kind == "link" else ""
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
