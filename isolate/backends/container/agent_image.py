"""For a remote engine: an image whose root is a Python that we trust, and holds the caller's image as data.

The first process has to mount, and sees all that the engine adds to a container. So it must not be a
program of the caller's image, nor load a library from there.
"""

from __future__ import annotations

import functools
import hashlib
import io
import os
import platform
import sys
import tarfile
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import attrs

from ...errors import BackendUnavailableError, printable
from ...host.engine import Engine
from ...images import export, progress
from ...plan.host import SYSTEM_PATH
from ...plan.layout import ancestors
from ...plan.runtime import portable_runtime
from ...plan.skeleton import PRIVATE
from . import images

# Where the first process finds the files of the caller's image.
TREE = f"{PRIVATE}/image"

# Parts of the standard library's directory that are large, or the caller's own.
_LEFT_OUT = ("site-packages", "dist-packages", "test", "idlelib", "ensurepip", "tkinter", "config-")
_SECONDS_TO_COPY = 1800
# Or each start of a pool would build its own.
_building = threading.Lock()


@attrs.frozen
class Python:
    """An image in the engine, and how to start Python in it."""

    image: str
    command: Sequence[str]
    environment: Mapping[str, str]

    @classmethod
    def on_path_of(cls, image: images.EngineImage) -> Python:
        return cls(image.name, ["python3"], {"PATH": image.env.get("PATH", SYSTEM_PATH)})


def trusted_python(engine: Engine, named: str | None, cleanup: ExitStack) -> Python | None:
    """That of the named image, else a copy of the caller's. None if that cannot run on the engine."""
    if named is not None:
        return Python.on_path_of(images.obtain(engine, named, cleanup))
    if not _can_lend_python(engine):
        return None
    with _building:
        if not export.image_id(engine, name := _name_of_callers_python()):
            _send_callers_python(engine, name)
    return Python(name, portable_runtime().command, {})


def _can_lend_python(engine: Engine) -> bool:
    return sys.platform == "linux" and platform.machine() == images.architecture(engine)


@functools.cache
def _name_of_callers_python() -> str:
    statuses = {bind.path: os.stat(bind.source) for bind in portable_runtime().binds}
    return _name_for(sys.version, [(path, s.st_size, s.st_mtime_ns) for path, s in statuses.items()])


def _name_for(*identity: object) -> str:
    return images.name_for(hashlib.sha256(ascii(identity).encode()).hexdigest())


def _send_callers_python(engine: Engine, name: str) -> None:
    progress.say(f"Sending this Python to {engine.kind}")
    binds = portable_runtime().binds
    with tempfile.TemporaryFile() as file:
        try:
            with tarfile.open(fileobj=file, mode="w") as archive:
                for directory in sorted({path for bind in binds for path in ancestors(bind.path)} - {"/"}):
                    member = tarfile.TarInfo(directory.lstrip("/"))
                    member.type, member.mode = tarfile.DIRTYPE, 0o755
                    archive.addfile(member)
                for bind in binds:
                    archive.add(bind.source, bind.path, filter=_for_any_user)
        except OSError as error:
            raise BackendUnavailableError(
                printable(f"This Python cannot be packed for the engine: {error}."),
                "Name an image that you trust to run the guest agent, with Container(agent_image=...).",
            ) from error
        file.seek(0)
        images.add(engine, file, name)


def _for_any_user(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if member.issym() or (member.isdir() and os.path.basename(member.name).startswith(_LEFT_OUT)):
        return None
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def holding(engine: Engine, python: Python, image: images.EngineImage) -> Python:
    """The same Python, with the files of `image` at `TREE`. The engine copies them, and runs nothing."""
    with _building:
        if not export.image_id(engine, name := _name_for(python.image, image.name)):
            progress.say(f"Copying the image in {engine.kind}")
            _build(engine, f"FROM {python.image}\nCOPY --from={image.name} / {TREE}\n", name)
    return attrs.evolve(python, image=name)


def _build(engine: Engine, dockerfile: str, name: str) -> None:
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        member = tarfile.TarInfo("Dockerfile")
        member.size = len(dockerfile)
        archive.addfile(member, io.BytesIO(dockerfile.encode()))
    with engine.trying_to(f"build {name}"):
        # The SDK's own `build` would send the engine the caller's logins for every registry.
        said = engine.api.post(
            f"{engine.api.base_url}/v{engine.api.api_version}/build",
            params={"t": name, "forcerm": "1", "nocache": "1", "networkmode": "none"},
            data=context.getvalue(),
            headers={"Content-Type": "application/x-tar"},
            timeout=_SECONDS_TO_COPY,
        ).text
    if not export.image_id(engine, name):
        raise BackendUnavailableError(
            f"The engine did not build {name}: {printable(said.strip()[-500:])}",
            "Check that its disk has room, and that you may build images there.",
        )
