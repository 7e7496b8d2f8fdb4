"""Writing a cached image as an OCI archive. The cache keeps no packed layers, so the archive has one."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import tarfile
from typing import IO

from ..errors import PolicyError, printable
from ..host.atomic_file import AtomicFile
from . import originals
from .blobs import digest_of
from .image import Defect
from .packing import LayerWriter, walk
from .reference import Name, parse
from .resolution import resolve_whole

_MEDIA_TYPE = "application/vnd.oci.image.{}"


def export(reference: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """The file is private, and appears whole or not at all."""
    name = parse(reference)
    with contextlib.ExitStack() as cleanup:
        root = os.path.realpath(resolve_whole(reference, cleanup).root)
        try:
            draft = cleanup.enter_context(contextlib.closing(AtomicFile(os.path.realpath(path))))
            _write(draft.file, root, name if isinstance(name, Name) and name.version[0] == ":" else None)
            draft.publish()
        except (OSError, Defect) as error:
            raise PolicyError(printable(f"export: {os.fspath(path)} cannot be written: {error}")) from None


def _write(file: IO[bytes], root: str, name: Name | None) -> None:
    # The layer's header holds its digest, so it is filled in afterwards.
    file.seek(tarfile.BLOCKSIZE)
    writer = LayerWriter(file)
    for item in itertools.islice(walk(root, "/", originals.attributes(root)), 1, None):
        writer.add(item)
    digest, size = writer.finish(), file.tell() - tarfile.BLOCKSIZE
    file.seek(0)
    file.write(_header(_blob(digest), size))
    file.seek(0, os.SEEK_END)

    def add(content: object, name: str = "") -> dict[str, object]:
        data = json.dumps(content).encode()
        file.write(_header(name or _blob(digest_of(data)), len(data)) + data)
        file.write(bytes(-len(data) % tarfile.BLOCKSIZE))
        return {"digest": digest_of(data), "size": len(data)}

    def kind(suffix: str) -> dict[str, object]:
        return {"mediaType": _MEDIA_TYPE.format(suffix)}

    config = originals.config(root) | {"rootfs": {"type": "layers", "diff_ids": [digest]}}
    config["history"] = [{"created_by": "isolate images export"}]
    manifest = kind("manifest.v1+json") | {
        "schemaVersion": 2,
        "config": kind("config.v1+json") | add(config),
        "layers": [kind("layer.v1.tar") | {"digest": digest, "size": size}],
    }
    entry = kind("manifest.v1+json") | add(manifest)
    if name:
        entry["annotations"] = {"org.opencontainers.image.ref.name": str(name)}
    add(kind("index.v1+json") | {"schemaVersion": 2, "manifests": [entry]}, "index.json")
    add({"imageLayoutVersion": "1.0.0"}, "oci-layout")
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _header(name: str, size: int) -> bytes:
    """In GNU's format it is one block, whatever the size."""
    header = tarfile.TarInfo(name)
    header.size = size
    return header.tobuf(tarfile.GNU_FORMAT)
