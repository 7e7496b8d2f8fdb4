"""What builds keep: the layer of each step, and the files of each cache mount.

sha256/KEY/layer.tar    KEY is a digest of all that went into it
sha256/KEY/step.json    the layer's digest, and the step as it was written
work/KEY/, KEY.lock     a step in progress, and the lock that other builds wait for

An entry enters and leaves by one rename. A build keeps its layers open, so a prune does not harm it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import attrs

from .inventory import Listing
from .store import Store

# Raise this when the layout changes, or when the same step would give a different layer.
VERSION = 1


@attrs.frozen
class CachedLayer:
    digest: str
    key: str = attrs.field(eq=False)
    file: IO[bytes] = attrs.field(eq=False)


class BuildCache(Store):
    def __init__(self) -> None:
        super().__init__()
        self.path = f"{os.path.dirname(self.path)}/steps-v{VERSION}"

    def find(self, key: str, cleanup: ExitStack) -> CachedLayer | None:
        try:
            return _open(key, f"{self.path}/sha256/{key}", cleanup)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None  # A damaged entry costs only doing the step again.

    def begin(self, work: str) -> IO[bytes]:
        """The file to write a layer to, in the directory of a turn at its key."""
        os.mkdir(f"{work}/step")
        return open(f"{work}/step/layer.tar", "xb")

    def keep(self, key: str, work: str, digest: str, step: str, cleanup: ExitStack) -> CachedLayer:
        Path(work, "step/step.json").write_text(json.dumps({"digest": digest, "step": step}))
        layer = _open(key, f"{work}/step", cleanup)
        self._take_out(key, work)
        os.rename(f"{work}/step", f"{self.path}/sha256/{key}")
        return layer

    def discard(self, key: str) -> None:
        """For a damaged layer. Half an entry is as good as none."""
        shutil.rmtree(f"{self.path}/sha256/{key}", ignore_errors=True)

    def listings(self) -> list[Listing]:
        """Newest first. The one reference of each is its step."""
        found = []
        for key in self.contents("sha256"):
            directory = Path(self.path, "sha256", key)
            try:
                status = (directory / "layer.tar").stat()
                size, added = status.st_size, status.st_mtime
                steps: tuple[str, ...] = (str(json.loads((directory / "step.json").read_bytes())["step"]),)
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                steps, size, added = (), 0, 0  # It has to be listed, or it could not be pruned.
            found.append(Listing(f"sha256:{key}", steps, size, datetime.fromtimestamp(added, UTC)))
        return sorted(found, key=lambda listing: listing.added, reverse=True)

    def prune(self) -> list[Listing]:
        """Remove every entry that is not being written just now, and return those."""
        self.sweep()
        removed = []
        for listing in self.listings():
            with self.working_on(key := listing.digest.removeprefix("sha256:"), wait=False) as work:
                if work:
                    self._take_out(key, work)
                    removed.append(listing)
        return removed

    def _take_out(self, key: str, work: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self.path}/sha256/{key}", f"{work}/old")


def _open(key: str, path: str, cleanup: ExitStack) -> CachedLayer:
    """Through one descriptor, since the entry may be replaced meanwhile."""
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with open(os.open("step.json", os.O_RDONLY, dir_fd=directory), "rb") as record:
            digest = str(json.load(record)["digest"])
        file = cleanup.enter_context(open(os.open("layer.tar", os.O_RDONLY, dir_fd=directory), "rb"))  # noqa: SIM115
    finally:
        os.close(directory)
    return CachedLayer(digest, key, file)
