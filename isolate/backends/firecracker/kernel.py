"""The guest's kernel: an image that Firecracker can load, and the drivers that it needs as modules."""

from __future__ import annotations

import functools
import lzma
import mmap
import os
import re
import sys
import zlib
from pathlib import Path

from ...errors import BackendUnavailableError
from . import cache
from .cpio import Archive

# The name of the record that `isolate setup firecracker` leaves.
PREPARED = "kernel-prepared"
REMEDY = (
    "Run `isolate setup firecracker`, or name a kernel and its modules: "
    "Firecracker(kernel='/boot/vmlinuz-VERSION', modules='/lib/modules/VERSION')."
)
# Where distributions put the kernel of a version.
PLACES = ("boot/vmlinuz-{}", "usr/lib/modules/{}/vmlinuz", "lib/modules/{}/vmlinuz")

# The drivers for plain TCP. A guest boots without them, and then has only the proxy.
NETFILTER = "netfilter"
# Each list is loaded in order. ext4 asks for its checksum by name, so that is not among its dependencies.
_DRIVERS = {
    "modules": ("virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "squashfs", "overlay", "unix"),
    "ext4": ("crc32c_generic", "ext4"),
    NETFILTER: ("crc32c_generic", "nf_tables", "nft_chain_nat", "nft_redir"),
}
_LZ4_LEGACY, _LZ4_BLOCK = b"\x02\x21\x4c\x18", 8 * 1024 * 1024


def find(image: str | None, modules: str | None) -> cache.Record:
    """The named kernel, else the one that `isolate setup` prepared, else the host's own."""
    if image is None and modules is None and (prepared := cache.load(PREPARED)):
        return prepared
    path = Path(os.path.abspath(image)) if image else of_host()
    try:
        status = path.stat()
        path.open("rb").close()
    except OSError as error:
        raise BackendUnavailableError(
            f"There is no guest kernel: cannot read {path}: {error.strerror}.", REMEDY
        ) from None
    tree = Path(os.path.abspath(modules)) if modules else modules_of(path)
    name = cache.name_for("kernel", str(path), str(tree))
    state = [f"{status.st_size} {status.st_mtime_ns}"]
    record = cache.load(name)
    if record and record.facts["state"] == state and is_complete(record):
        return record
    return prepare(name, path, tree, [str(path)], state)


def is_complete(record: cache.Record) -> bool:
    """An earlier release packed fewer drivers."""
    return record.digests.keys() >= _DRIVERS.keys()


def of_host() -> Path:
    places = [Path("/", place.format(os.uname().release)) for place in PLACES]
    return next((place for place in places if os.access(place, os.R_OK)), places[0])


@functools.cache
def version_of(image: Path) -> tuple[int, ...]:
    """From the banner in a prepared image, whose name is its digest. Empty if it has none."""
    with open(image, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        banner = re.search(rb"Linux version (\d+)\.(\d+)", data)
        return (int(banner[1]), int(banner[2])) if banner else ()


def modules_of(image: Path) -> Path | None:
    """Where a distribution keeps the modules of a kernel that is in one of `PLACES`."""
    if (beside := image.resolve().parent).parent.name == "modules":
        return beside
    version = image.resolve().name.partition("-")[2]
    places = (image.resolve().parent.parent / lib / version for lib in ("lib/modules", "usr/lib/modules"))
    return next((place for place in places if version and place.is_dir()), None)


def prepare(
    name: str, image: Path, modules: Path | None, sources: list[str], state: list[str]
) -> cache.Record:
    if modules and not modules.is_dir():
        raise BackendUnavailableError(f"The kernel's modules, {modules}, are not a directory.", REMEDY)
    files = {_module_name(path.name): path for path in modules.rglob("*.ko*")} if modules else {}
    with cache.building():
        loadable = _unpack_image(image)
        parts = {"image": loadable} | {role: _pack_drivers(role, files) for role in _DRIVERS}
        writers = {role: (lambda path, data=data: path.write_bytes(data)) for role, data in parts.items()}
        return cache.save(name, sources, writers, {"state": state})


def _unpack_image(path: Path) -> bytes:
    """Firecracker takes an ELF file on x86-64, and a plain `Image` on arm64."""
    data = path.read_bytes()
    if data[0x202:0x206] == b"HdrS":
        # The x86 boot protocol: the payload lies after the set-up sectors, and ends with its own length.
        offset, size = (int.from_bytes(data[at : at + 4], "little") for at in (0x248, 0x24C))
        data = data[(data[0x1F1] + 1) * 512 + offset :][:size]
    elif data[4:8] == b"zimg":
        offset, size = (int.from_bytes(data[at : at + 4], "little") for at in (8, 12))
        data = data[offset:][:size]
    data = _decompress(data, path)
    if not data.startswith(b"\x7fELF") and data[0x38:0x3C] != b"ARM\x64":
        raise BackendUnavailableError(f"{path} is not a Linux kernel in a format that isolate knows.", REMEDY)
    return data


def _decompress(data: bytes, path: Path) -> bytes:
    """Whatever follows the compressed stream is ignored, and plain data is returned as it is."""
    try:
        if data.startswith(b"\xfd7zXZ\0"):
            return lzma.LZMADecompressor().decompress(data)
        if data.startswith(b"\x1f\x8b"):
            return zlib.decompressobj(wbits=31).decompress(data)
        if data.startswith(b"\x28\xb5\x2f\xfd"):
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
            return zstd.ZstdDecompressor().decompress(data)
        return _decompress_lz4(data) if data.startswith(_LZ4_LEGACY) else data
    except ImportError as error:
        raise BackendUnavailableError(
            f"Unpacking {path} takes the module {error.name}.",
            "Install isolate with its `firecracker` extra.",
        ) from None
    except Exception as error:  # each library has an error class of its own
        raise BackendUnavailableError(f"{path} is damaged: {error}.", REMEDY) from None


def _decompress_lz4(data: bytes) -> bytes:
    import lz4.block

    blocks, at = [], len(_LZ4_LEGACY)
    while at + 4 < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        blocks.append(lz4.block.decompress(data[at + 4 : end], uncompressed_size=_LZ4_BLOCK))
        at = end
    return b"".join(blocks)


def _module_name(file_name: str) -> str:
    return file_name.split(".")[0].replace("-", "_")


def _pack_drivers(role: str, files: dict[str, Path]) -> bytes:
    """A part of the initramfs. A driver without a file is taken to be built in; the boot will tell."""
    archive = Archive()
    packed: list[str] = []

    def pack(name: str) -> None:
        if name in files and name not in packed:
            code = _decompress(files[name].read_bytes(), files[name])
            listed = re.search(rb"\0depends=([\w,-]*)", code)
            for needed in listed[1].decode().split(",") if listed else ():
                pack(_module_name(needed))
            directory = "optional" if role == NETFILTER else "drivers"
            archive.add(f"{directory}/{role}-{len(packed):02}-{name}.ko", code)
            packed.append(name)

    for name in _DRIVERS[role]:
        pack(name)
    return archive.to_bytes()
