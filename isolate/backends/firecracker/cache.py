"""Built files, named by their content, and the records that say what each was built from."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import attrs

from ...errors import BackendUnavailableError
from ...host.locks import locked
from ...host.paths import cache_directory

# Part of the directory's name, so that releases with different formats can share a cache.
_FORMAT = 1
_DRAFT = "draft"


@attrs.frozen
class Record:
    """`digests` names each file, `stamps` tells at a glance that it is untouched, `facts` are its maker's."""

    name: str
    sources: list[str]
    digests: dict[str, str]
    stamps: dict[str, list[int]]
    facts: dict[str, list[str]]

    def path(self, role: str) -> Path:
        return directory() / self.digests[role]

    def check(self, *, thoroughly: bool = False) -> None:
        for role, digest in self.digests.items():
            path = self.path(role)
            with contextlib.suppress(FileNotFoundError):
                if (not thoroughly and _stamp(path) == self.stamps[role]) or _digest(path) == digest:
                    continue
            path.unlink(missing_ok=True)
            raise _discard(self.name, path)


def directory() -> Path:
    path = cache_directory() / f"firecracker-{_FORMAT}"
    path.mkdir(exist_ok=True)
    return path


def name_for(kind: str, *identity: object) -> str:
    return f"{kind}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}"


def load(name: str) -> Record | None:
    path = directory() / f"{name}.json"
    try:
        text = path.read_bytes()
        record = Record(**json.loads(text))
    except FileNotFoundError:
        return None
    except (TypeError, ValueError):
        raise _discard(name, path) from None
    if not all(record.path(role).exists() for role in record.digests) and path.read_bytes() != text:
        return load(name)  # another process has just built it anew
    record.check()
    return record


def save(
    name: str,
    sources: list[str],
    writers: Mapping[str, Callable[[Path], object]],
    facts: dict[str, list[str]],
) -> Record:
    """Call it under `building()`. The record lasts until it is replaced, or one of its `sources` has gone."""
    home, digests, stamps = directory(), {}, {}
    draft = home / _DRAFT
    try:
        for role, write in writers.items():
            draft.unlink(missing_ok=True)
            write(draft)
            draft.chmod(0o444)  # the VMM has an id of its own; the cache's directory keeps others out
            digests[role] = _digest(draft)
            target = home / digests[role]
            if not target.exists() or _digest(target) != digests[role]:
                _publish(draft, target)
            stamps[role] = _stamp(target)
        record = Record(name, sources, digests, stamps, facts)
        draft.unlink(missing_ok=True)
        draft.write_text(json.dumps(attrs.asdict(record)))
        _publish(draft, home / f"{name}.json")
    finally:
        _sweep(home)
    return record


def _publish(draft: Path, target: Path) -> None:
    with open(draft, "rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave the name without the content
    draft.replace(target)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """One builder at a time, among threads and processes."""
    home = directory()
    try:
        with locked(home.resolve()):
            yield
    except OSError as error:
        raise BackendUnavailableError(
            f"The microVM's files could not be built in {home}: {error}.",
            "If the disk is full, free some space or set ISOLATE_CACHE to another directory.",
        ) from error


def _sweep(home: Path) -> None:
    """Remove what nothing will ask for again. A running VM keeps the files that it has open."""
    wanted: set[str] = set()
    for path in home.glob("*.json"):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            record = json.loads(path.read_bytes())
            if all(map(os.path.exists, record["sources"])):
                wanted.update([path.name, *record["digests"].values()])
    for path in home.iterdir():
        if path.name not in wanted and not path.is_dir():
            path.unlink(missing_ok=True)


def _discard(name: str, damaged: Path) -> BackendUnavailableError:
    (directory() / f"{name}.json").unlink(missing_ok=True)
    return BackendUnavailableError(
        f"The cache is corrupt: {damaged} was damaged or missing, and has been discarded.",
        "Run `isolate setup firecracker` to build it again. If this recurs, check the disk.",
    )


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
