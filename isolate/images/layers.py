"""Verifying a layer, and applying its entries to a tree."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import tarfile
from collections.abc import Iterator

from .blobs import Blobs, open_blob, verify
from .budget import Budget
from .image import Defect
from .manifests import Layer
from .originals import Attributes
from .streams import TarStream
from .tree import Tree

WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
# Other names with this prefix are the book-keeping of AUFS.
_RESERVED = ".wh..wh."
_MAX_PATH = 4096
_MAX_MTIME = 1 << 33
# What an entry can bring about. Any other failure, such as a full disk, is the host's.
_ENTRY_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EMLINK, errno.EISDIR)


def check_layer(blobs: Blobs, layer: Layer, budget: Budget) -> None:
    with _verified(blobs, layer, budget):
        pass


def unpack_layer(blobs: Blobs, layer: Layer, tree: Tree, budget: Budget) -> None:
    with _verified(blobs, layer, budget) as stream:
        unpack_stream(stream, tree)


def unpack_stream(stream: TarStream, tree: Tree) -> None:
    tree.begin_layer()
    for member, content in stream.members():
        try:
            _apply(tree, member, content)
        except OSError as error:
            if error.errno not in _ENTRY_ERRORS:
                raise
            raise Defect(f"the entry {member.name[:200]!r} cannot be made: {error.strerror}") from error


@contextlib.contextmanager
def _verified(blobs: Blobs, layer: Layer, budget: Budget) -> Iterator[TarStream]:
    with open_blob(blobs, layer.name) as file:
        if layer.digest:
            verify("a layer", layer.digest, f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")
            file.seek(0)
        stream = TarStream(file, budget, f"the layer {layer.name}")
        yield stream
        verify("a layer's content", layer.diff_id, stream.finish())


def _apply(tree: Tree, member: tarfile.TarInfo, content: Iterator[bytes]) -> None:
    path = split_name(member.name)
    mtime = member.mtime if 0 <= member.mtime < _MAX_MTIME else 0
    if not path:
        if not member.isdir():
            raise Defect("a layer replaces the root with something that is not a directory")
    elif path[-1] == _OPAQUE:
        tree.hide_contents(path[:-1])
    elif any(part.startswith(_RESERVED) for part in path):
        pass
    elif path[-1].startswith(WHITEOUT):
        name = path[-1].removeprefix(WHITEOUT)
        if name in ("", ".", ".."):
            raise Defect(f"the whiteout {member.name!r} names no file")
        tree.hide((*path[:-1], name))
    elif member.isdir():
        tree.add_directory(path, attributes_of(member), mtime)
    elif member.isreg():
        tree.add_file(path, attributes_of(member), mtime, content)
    elif member.issym() and member.linkname and "\0" not in member.linkname:
        tree.add_symlink(path, member.linkname, attributes_of(member), mtime)
    elif member.islnk() and (target := split_name(member.linkname)):
        tree.add_hard_link(path, target)
    elif member.isdev():
        tree.leave_out(path)
    else:
        raise Defect(f"the entry {member.name!r} is of an unknown kind, or links to nothing")


def attributes_of(member: tarfile.TarInfo) -> Attributes:
    given = member.pax_headers.get("SCHILY.xattr.security.capability", "").encode(errors="surrogateescape")
    capabilities = b""
    # The third revision adds the id of its builder's root, which means nothing here.
    if member.isreg() and (given[3:4], len(given)) in ((b"\x02", 20), (b"\x03", 24)):
        capabilities = bytes([given[0] & 1, 0, 0, 2]) + given[4:20]
    return Attributes(member.uid % 2**32, member.gid % 2**32, member.mode & 0o7777, capabilities.hex())


def split_name(name: str) -> tuple[str, ...]:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if ".." in parts or "\0" in name or len(name) > _MAX_PATH:
        raise Defect(f"a layer has the unsafe path {name[:200]!r}", "Do not use this image.")
    return parts
