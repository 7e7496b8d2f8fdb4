"""The state directory: a folder for each lasting sandbox and each snapshot.

    lock                        held by the one service that uses the directory
    sandboxes/ID/record.json    a `Record`. It is written last, so "paused" means that the rest is whole
    sandboxes/ID/files          a paused sandbox's snapshot
    sandboxes/ID/memory/        its checkpoint, if the backend takes one
    snapshots/ID/               record.json and files
    scratch/                    uploads on their way; emptied at each start

Every method blocks.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import attrs
from attrs.validators import instance_of

from ...errors import BackendUnavailableError, SnapshotError
from ...host.atomic_file import AtomicFile
from ...host.durable import sync
from ...host.locks import lock
from . import decisions

VERSION = 1
SANDBOXES, SNAPSHOTS = "sandboxes", "snapshots"
FILES, MEMORY, _RECORD = "files", "memory", "record.json"

T = TypeVar("T", bound=attrs.AttrsInstance)


def typed(*kinds: type | None, **options: Any) -> Any:
    """A field that is checked, since it is read from a file."""
    return attrs.field(validator=instance_of(tuple(kind or type(None) for kind in kinds)), **options)


@attrs.define(kw_only=True, on_setattr=attrs.setters.NO_OP)
class Record:
    """All that is known of a sandbox while it is paused. Times are Unix seconds.

    Attributes:
        arguments: As the client sent them, so that the named policy of the day applies when it resumes.
        saved: The bytes that it takes on disk while it is paused.
        allow: What `restrict` has left of its network.
    """

    id: str = typed(str)
    owner: str = typed(str)
    name: str | None = typed(str, None)
    trusted: bool = typed(bool)
    arguments: dict[str, Any] = typed(dict, repr=False)
    backend: str = typed(str)
    memory: int | None = typed(int, None)
    disk: int = typed(int)
    labels: dict[str, str] = typed(dict)
    notes: dict[str, Any] = typed(dict, repr=False)
    created: float = typed(float, int)
    last_used: float = typed(float, int)
    idle: float | None = typed(float, int, None)
    lifetime: float | None = typed(float, int, None)
    state: str = typed(str, default="starting")
    workdir: str = typed(str, default="")
    restored: bool = typed(bool, default=False)
    saved: int = typed(int, default=0)
    state_lost: bool = typed(bool, default=False)
    deadline: float | None = typed(float, int, None, default=None)
    at_deadline: str = typed(str, default="destroy")
    allow: list[str] | None = typed(list, None, default=None)


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = Path(os.path.realpath(directory))

    def open(self, cleanup: contextlib.ExitStack) -> None:
        remedy = "Give each service a private directory of its own, with --state."
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            status = self.directory.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise BackendUnavailableError(
                    f"The state directory {self.directory} is open to other users, or is another's.",
                    f"Run `chmod 700` on it, or name a new directory inside it. {remedy}",
                )
            if lock(str(self.directory / "lock"), cleanup, exclusive=True, wait=False) is None:
                raise BackendUnavailableError(f"Another service is using {self.directory}.", remedy)
            shutil.rmtree(self.directory / "scratch", ignore_errors=True)
            for kind in (SANDBOXES, SNAPSHOTS, "scratch"):
                (self.directory / kind).mkdir(exist_ok=True)
        except OSError as error:
            raise BackendUnavailableError(
                f"The state directory {self.directory} cannot be used: {error.strerror}.", remedy
            ) from None

    def folder(self, kind: str, id: str) -> Path:
        return self.directory / kind / id

    def load(self, kind: str, record: type[T]) -> list[T]:
        """A folder with no record was never finished. Files whose record is damaged are left in place."""
        found = []
        for folder in sorted((self.directory / kind).iterdir()):
            try:
                fields = json.loads((folder / _RECORD).read_bytes())
                if (version := fields.pop("version")) != VERSION:
                    raise BackendUnavailableError(
                        f"{folder} is stored in version {version!r}, and this release reads {VERSION}.",
                        "Upgrade isolate, or give this service another directory with --state.",
                    )
                if fields["id"] != folder.name:
                    raise ValueError("it is another's")
                found.append(record(**fields))
            except FileNotFoundError:
                shutil.rmtree(folder)
            except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
                decisions.log("damaged", level=logging.ERROR, path=str(folder), cause=type(error).__name__)
                if not (folder / FILES).exists():  # a power cut can empty a running sandbox's record
                    shutil.rmtree(folder, ignore_errors=True)
        return found

    def make_folder(self, kind: str, id: str) -> Path:
        with writing():
            self.folder(kind, id).mkdir(exist_ok=True)
        return self.folder(kind, id)

    def write(self, kind: str, fields: dict[str, Any], *, durably: bool = True) -> None:
        folder = self.make_folder(kind, fields["id"])
        data = json.dumps({"version": VERSION, **fields}).encode()
        with writing():
            if not durably:
                (folder / "draft").write_bytes(data)
                os.replace(folder / "draft", folder / _RECORD)
                return
            with contextlib.closing(AtomicFile(str(folder / _RECORD))) as draft:
                draft.file.write(data)
                draft.publish()
            sync(folder.parent)

    def size(self, id: str) -> int:
        return sum(path.lstat().st_blocks * 512 for path in self.folder(SANDBOXES, id).rglob("*"))

    def drop_contents(self, id: str) -> None:
        folder = self.folder(SANDBOXES, id)
        with contextlib.suppress(OSError):
            (folder / FILES).unlink()
        shutil.rmtree(folder / MEMORY, ignore_errors=True)

    def remove(self, kind: str, id: str) -> None:
        (self.folder(kind, id) / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder(kind, id), ignore_errors=True)

    @contextlib.contextmanager
    def scratch_file(self) -> Iterator[Path]:
        """A path that nothing has yet. Whatever is put there is removed afterwards."""
        path = self.directory / "scratch" / secrets.token_hex(8)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(
            f"The service's state cannot be written: {error.strerror}. Make room in its state directory."
        ) from None
