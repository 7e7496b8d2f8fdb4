"""An image that is being built: one copy of its base, to which each step's layer is applied in place.

It changes only in the store's work/. To run a step it is moved among the images, under a new name each time,
so that no backend takes it for one that it has seen. Its `owned_tree` is kept up to date and moves with it.
The copy shares no inode with the base: programs such as gzip and cron refuse a file with other links.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ..errors import UnsupportedError
from ..host.locks import lock
from ..linux.idmap import IdMap
from . import inventory, originals, owned_tree
from .budget import Budget
from .build_cache import BuildCache, CachedLayer
from .image import Defect, Image
from .layers import unpack_stream
from .manifests import Manifest
from .originals import Attributes
from .owned_copy import Copier
from .store import DRAFT_PREFIX, OwnedTrees, Store
from .streams import TarStream
from .tree import Tree


class Draft:
    """`root` is its tree, except while it is `shown`."""

    def __init__(self, base: Image | None, cleanup: ExitStack) -> None:
        self._store, self._trees = Store(), OwnedTrees()
        self._remove_abandoned()
        key = f"draft-{secrets.token_hex(8)}"
        self._home = f"{cleanup.enter_context(self._store.working_on(key))}/image"
        self._owned = f"{cleanup.enter_context(self._trees.working_on(key))}/owned"
        os.mkdir(self._home)
        Path(self._home, "image.json").touch()
        lock(f"{self._home}/image.json", cleanup, exclusive=False)
        self.root = os.path.realpath(f"{self._home}/root")
        self.layers: tuple[CachedLayer, ...] = ()
        self._attributes = originals.attributes(str(base.root)) if base else {}
        if base:
            as_caller = [[(0, os.geteuid(), 1)], [(0, os.getegid(), 1)]]
            Copier(self.root, {}, as_caller).copy(str(base.root), None, self.root, None, "")
        self._budget = Budget()
        self._tree = cleanup.enter_context(Tree(self.root, self._budget, self._attributes if base else None))
        # What the owned tree was last brought up to, and the paths written since.
        self._owned_layers: tuple[CachedLayer, ...] = ()
        self._written: set[str] = set()
        self._is_surveyed = True

    def apply(self, layer: CachedLayer) -> None:
        """After a failure the draft is of no more use."""
        self._is_surveyed = False
        layer.file.seek(0)
        try:
            stream = TarStream(layer.file, self._budget, "a step's layer")
            unpack_stream(stream, self._tree)
            if stream.finish() != layer.digest:
                raise Defect("a step's layer in the cache was damaged, and is now removed", "Build again.")
        except Defect:
            BuildCache().discard(layer.key)
            raise
        self.layers += (layer,)

    def attributes(self) -> dict[str, Attributes]:
        if not self._is_surveyed:
            self._attributes, written = self._tree.take_changes()
            self._written |= written
            self._is_surveyed = True
        return self._attributes

    @contextlib.contextmanager
    def shown(self) -> Iterator[Image]:
        """As an image with no settings, so that its user is root."""
        originals.write(self._home, b"{}", {}, self.attributes())
        with ExitStack() as held:
            digest = f"sha256:{DRAFT_PREFIX}{secrets.token_hex(16)}"
            image = self._store.add(digest, self._home, {}, self._tree.finish(), held)
            held.callback(os.rename, self._store.directory(digest), self._home)
            held.callback(self._take_back_owned, image)
            self.hand_over_owned(image)
            yield image

    def publish(self, manifest: Manifest, cleanup: ExitStack) -> Image:
        """Make it an image for good."""
        originals.write(self._home, manifest.config, manifest.settings, self.attributes())
        return self._store.add(manifest.digest, self._home, manifest.env, self._tree.finish(), cleanup)

    def hand_over_owned(self, image: Image) -> None:
        """Spare the first start of `image` a copy. It has to have the draft's files, and root as its user."""
        if not os.path.exists(self._owned):
            return
        root, ids = str(image.root), IdMap.for_cache()
        try:
            owned_tree.check_ids(ids, originals.settings(root).highest)
        except UnsupportedError:
            return  # a start will say so
        if self._owned_layers != self.layers:
            owned_tree.copy(root, f"{self._owned}/root", ids, (0, 0), sorted(self._written))
        name = owned_tree.name_of(root, ids)
        try:
            os.rename(self._owned, self._trees.directory(f"sha256:{name}"))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise

    def _take_back_owned(self, image: Image) -> None:
        """Only a backend that shares the host's files has made one."""
        name = owned_tree.name_of(str(image.root), IdMap.for_cache())
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._trees.directory(f"sha256:{name}"), self._owned)
            self._written, self._owned_layers = set(), self.layers

    def _remove_abandoned(self) -> None:
        self._store.sweep()
        for digits in self._store.contents("sha256"):
            if digits.startswith(DRAFT_PREFIX):
                inventory.remove(self._store, f"sha256:{digits}")
        self._trees.prune(self._store)
