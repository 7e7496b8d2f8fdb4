"""Listing and pruning the cache."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import attrs

from ..host.locks import lock
from .store import OwnedTrees, Store


@attrs.frozen
class Listing:
    digest: str
    references: tuple[str, ...]
    size: int
    added: datetime


def list_images() -> list[Listing]:
    """Every cached image, newest first."""
    store = Store()
    references = defaultdict(list)
    for key in store.contents("names"):
        if record := store.recall(key):
            references[record.digest].append(record.reference)
    found = []
    for digits in store.contents("sha256"):
        digest = f"sha256:{digits}"
        directory = Path(store.directory(digest))
        try:
            added = datetime.fromtimestamp(directory.stat().st_mtime, UTC)
        except FileNotFoundError:
            continue  # Pruned just now.
        found.append(Listing(digest, tuple(sorted(references[digest])), _size(directory), added))
    return sorted(found, key=lambda listing: listing.added, reverse=True)


def prune(*, only_unreferenced: bool = False) -> tuple[list[Listing], list[Listing]]:
    """Remove images and interrupted work. Returns the images removed, and those spared as in use."""
    store = Store()
    store.sweep()
    removed: list[Listing] = []
    in_use: list[Listing] = []
    for listing in list_images():
        if not (only_unreferenced and listing.references):
            (removed if remove(store, listing.digest) else in_use).append(listing)
    for key in store.contents("names"):
        with store.working_on(key, wait=False) as work:
            record = store.recall(key)
            if work and not (record and os.path.exists(store.directory(record.digest))):
                Path(store.path, "names", key).unlink(missing_ok=True)
    OwnedTrees().prune(store)
    return removed, in_use


def remove(store: Store, digest: str) -> bool:
    directory = store.directory(digest)
    with store.working_on("prune") as work, ExitStack() as held:
        if lock(f"{directory}/image.json", held, exclusive=True, wait=False) is None:
            return not os.path.exists(directory)
        os.rename(directory, f"{work}/image")
    return True


def _size(directory: Path) -> int:
    try:
        trees = 1 + sum(name.startswith(directory.name) for name in OwnedTrees().contents("sha256"))
        return trees * int(json.loads((directory / "image.json").read_bytes())["size"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return 0  # A damaged image has to be listed, or it could not be pruned.
