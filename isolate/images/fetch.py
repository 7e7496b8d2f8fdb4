"""Bringing one image into the cache, from wherever it is."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack

import attrs

from ..errors import BackendUnavailableError
from ..host import engine as engines
from . import blobs, export, manifests, originals, progress, skopeo
from .budget import Budget
from .image import Defect, Image
from .layers import check_layer, unpack_layer
from .reference import Archive, Cacheable, Id, Name
from .store import Source, Store
from .tree import Tree


@attrs.frozen
class Fetch:
    """With `only`, an image of any other digest is refused, and stays out of the cache."""

    store: Store
    reference: Cacheable
    work: str
    cleanup: ExitStack
    only: str | None = None

    def run(self, source: Source | None) -> tuple[Image, Source]:
        """With no `source`, look in the engine and then in the registry, as `docker run` does."""
        reference = self.reference
        if isinstance(reference, Archive):
            return self._from_archive(reference), "archive"
        with ExitStack() as connection:
            if source == "engine" or isinstance(reference, Id):
                return self._only_from_engine(engines.connect(connection)), "engine"
            engine = None if source == "registry" else engines.find(connection)
            if engine and (found := export.image_id(engine, str(reference))):
                return self._from_engine(engine, found), "engine"
            if program := shutil.which("skopeo"):
                # A new name, in case the skopeo of a killed owner is still winding up.
                folder = tempfile.mkdtemp(dir=self.work)
                skopeo.copy(program, reference, folder)
                files = blobs.InDirectory(folder, flat=True)
                return self._unpack(files, manifests.of_download(files)), "registry"
            return self._pulled_by(engine or engines.find(connection), reference), "registry"

    def _from_archive(self, archive: Archive) -> Image:
        files: blobs.Blobs
        if archive.is_directory:
            files = blobs.InDirectory(archive.path)
        else:
            progress.say(f"Reading {archive}")
            with blobs.open_regular(archive.path) as file:
                files = blobs.FromArchive(file, self.work)
        return self._unpack(files, manifests.of_archive(files))

    def _only_from_engine(self, engine: engines.Engine) -> Image:
        for name in filter(None, (self.only, str(self.reference))):
            if found := export.image_id(engine, name):
                return self._from_engine(engine, found)
        raise Defect(
            f"the engine at {engine.url} has no such image",
            "Build or load it there, or pull a name with `isolate images pull --from registry`.",
        )

    def _pulled_by(self, engine: engines.Engine | None, name: Name) -> Image:
        if engine is None:
            raise BackendUnavailableError(
                f"{name} is not cached, and there is neither skopeo nor an engine to pull it with.",
                f"Install skopeo, or give an archive. To use Docker or Podman instead: {engines.INSTALL_SDK}",
            )
        export.pull(engine, name)
        return self._only_from_engine(engine)

    def _from_engine(self, engine: engines.Engine, image_id: str) -> Image:
        image = self.store.open_by_engine_id(image_id, self.cleanup)
        if image and originals.are_complete(image.root):
            self._check_digest(image.digest)
            return image
        progress.say(f"Exporting {self.reference} from {engine.kind}")
        path = f"{self.work}/export.tar"
        export.save(engine, image_id, path)
        with blobs.open_regular(path) as file:
            files = blobs.FromArchive(file, self.work)
        os.unlink(path)
        image = self._unpack(files, manifests.of_archive(files))
        self.store.remember_engine_id(image, image_id)
        return image

    def _check_digest(self, digest: str) -> None:
        if self.only not in (None, digest):
            raise Defect("its source now has another image under that name", "The cached one is kept.")

    def _unpack(self, files: blobs.Blobs, manifest: manifests.Manifest) -> Image:
        self._check_digest(manifest.digest)
        budget = Budget()
        image = self.store.open(manifest.digest, self.cleanup)
        if image and originals.are_complete(image.root):
            # A bad copy is refused whether or not a good one happens to be cached.
            for layer in manifest.layers:
                check_layer(files, layer, budget)
            return image
        staged = f"{self.work}/image"
        os.mkdir(staged)
        with Tree(f"{staged}/root", budget) as tree:
            for number, layer in enumerate(manifest.layers, 1):
                progress.say(f"Unpacking {self.reference}: layer {number} of {len(manifest.layers)}")
                unpack_layer(files, layer, tree, budget)
            size = tree.finish()
            originals.write(staged, manifest.config, manifest.settings, tree.attributes())
        if image:
            originals.move(staged, image.root)
            return image
        return self.store.add(manifest.digest, staged, manifest.env, size, self.cleanup)
