"""The cache on disk. Everything enters and leaves it by one rename, so no reader sees half of anything.

sha256/HEX/root/        the flattened tree
sha256/HEX/image.json   its ENV and size; a user holds a shared lock on this, and `prune` an exclusive one
sha256/HEX/*.json       the rest are its `originals`
sha256/HEX/engine-ID    empty; an engine has this image under another id
names/KEY               what a reference stood for when it was last read
work/KEY/, KEY.lock     work in progress on a reference, and the lock of whoever is doing it
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Literal

import attrs

from ..errors import BackendUnavailableError, PolicyError, SandboxError, UnsupportedError, printable
from ..host import caller
from ..host.locks import lock
from ..host.paths import cache_directory
from .image import Image

# Raise this when the layout changes, or when the same image would unpack to a different tree.
VERSION = 1
# Raise this with it, and when the same image would give a different `owned_tree`.
OWNED_VERSION = 1

# No digest begins like this. It marks a `Draft` that is among the images while a step runs in it.
DRAFT_PREFIX = "0" * 32

Source = Literal["archive", "engine", "registry", "tag"]


@attrs.frozen
class Record:
    reference: str
    digest: str
    source: Source
    stamp: str = ""


def key_of(reference: str) -> str:
    return hashlib.sha256(os.fsencode(reference)).hexdigest()


class Store:
    """Paths are strings here, since building `Path` objects would be most of the cost of a cache hit."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise UnsupportedError('image: this system cannot unpack Linux images. Use backend="container".')
        self.path = f"{cache_directory()}/images/v{VERSION}"

    def directory(self, digest: str) -> str:
        return f"{self.path}/{digest.replace(':', '/')}"

    def contents(self, part: Literal["sha256", "names", "work"]) -> list[str]:
        try:
            return sorted(os.listdir(f"{self.path}/{part}"))
        except FileNotFoundError:
            return []

    def open(self, digest: str, cleanup: ExitStack) -> Image | None:
        """The image, if it is cached. It stays until `cleanup` closes."""
        directory = self.directory(digest)
        fd = lock(f"{directory}/image.json", cleanup, exclusive=False)
        if fd is None:
            return None
        try:
            with open(fd, "rb", buffering=0, closefd=False) as file:
                env = MappingProxyType(json.loads(file.read())["env"])
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(directory) from error
        return Image(digest, Path(f"{directory}/root"), env, cached=True)

    def open_by_engine_id(self, image_id: str, cleanup: ExitStack) -> Image | None:
        """An id is the config's digest, as ours is. In Docker's containerd store it is the index's."""
        digests = (f"sha256:{digits}" for digits in self.contents("sha256"))
        aliased = (digest for digest in digests if os.path.exists(self._alias(digest, image_id)))
        return self.open(next(aliased, image_id), cleanup)

    def remember_engine_id(self, image: Image, image_id: str) -> None:
        """The note lies with the image, and so is pruned with it."""
        if image_id != image.digest:
            Path(self._alias(image.digest, image_id)).touch()

    def _alias(self, digest: str, image_id: str) -> str:
        return f"{self.directory(digest)}/engine-{image_id.removeprefix('sha256:')}"

    def add(self, digest: str, staged: str, env: Mapping[str, str], size: int, cleanup: ExitStack) -> Image:
        """Move in the directory `staged`, which holds `root`."""
        directory = self.directory(digest)
        Path(staged, "image.json").write_text(json.dumps({"env": dict(env), "size": size}))
        with ExitStack() as early:
            # Locked before it can be seen, so that `prune` cannot take it before it is opened.
            lock(f"{staged}/image.json", early, exclusive=False)
            # Another reference may have brought the same image, and `prune` may then remove that.
            for _ in range(3):
                try:
                    os.rename(staged, directory)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                if image := self.open(digest, cleanup):
                    return image
        raise _damaged(directory)

    def recall(self, key: str) -> Record | None:
        try:
            with open(f"{self.path}/names/{key}", "rb", buffering=0) as file:
                return Record(**json.loads(file.read()))
        except (FileNotFoundError, ValueError, TypeError):
            return None  # A damaged record costs only reading the image again.

    def remember(self, record: Record, work: str) -> None:
        Path(work, "record").write_text(json.dumps(attrs.asdict(record)))
        os.replace(f"{work}/record", f"{self.path}/names/{key_of(record.reference)}")

    @contextlib.contextmanager
    def working_on(self, key: str, *, wait: bool = True) -> Iterator[str | None]:
        """Take the one turn at `key`, with an empty directory. Without `wait`, `None` if it is taken."""
        for part in "sha256", "names", "work":
            os.makedirs(f"{self.path}/{part}", 0o700, exist_ok=True)
        work = f"{self.path}/work/{key}"
        with ExitStack() as cleanup:
            if lock(f"{work}.lock", cleanup, exclusive=True, wait=wait) is None:
                yield None
                return
            cleanup.callback(os.unlink, f"{work}.lock")
            if os.path.exists(work):
                _remove(work)
            os.mkdir(work, 0o700)
            cleanup.callback(_remove, work)
            yield work

    def sweep(self) -> None:
        """Remove the work of processes that were killed."""
        for key in {name.removesuffix(".lock") for name in self.contents("work")}:
            with self._or_warn(key), self.working_on(key, wait=False):
                pass

    @contextlib.contextmanager
    def _or_warn(self, key: str) -> Iterator[None]:
        """One tree that resists must not stop every pull and prune."""
        try:
            yield
        except (OSError, SandboxError) as error:
            caller.warn(f"Files that the image cache does not need remain in {self.path}/work/{key}: {error}")

    def failure(self, error: OSError) -> BackendUnavailableError:
        return BackendUnavailableError(
            printable(f"The image cache {self.path} cannot be used: {error}"),
            "If the disk is full, run `isolate images prune`. ISOLATE_CACHE chooses another place.",
        )


class OwnedTrees(Store):
    """Each `owned_tree`, in sha256/HEX-IDS/. An earlier release shares the store, and could not remove one.

    Whoever uses a tree holds its image, and looks for the tree only in its turn at the tree's name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.path = f"{os.path.dirname(self.path)}/owned-v{OWNED_VERSION}"

    def prune(self, images: Store) -> None:
        """Remove those whose image has gone."""
        self.sweep()
        for name in self.contents("sha256"):
            image = images.directory(f"sha256:{name.partition('-')[0]}")
            with self._or_warn(name), self.working_on(name, wait=False) as work:
                if work and not os.path.exists(image):
                    with contextlib.suppress(FileNotFoundError):  # another prune was quicker
                        os.rename(self.directory(f"sha256:{name}"), f"{work}/tree")


def _remove(directory: str) -> None:
    try:
        shutil.rmtree(directory)
    except PermissionError:
        from .owned_helper import remove_with_subordinate_ids

        remove_with_subordinate_ids(directory)


def _damaged(directory: str) -> PolicyError:
    return PolicyError(f"image: the cached copy in {directory} is damaged. Run `isolate images prune`.")
