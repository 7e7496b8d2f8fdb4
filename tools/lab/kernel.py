"""Debian's kernel: its image, and its modules in the order in which they load."""

from __future__ import annotations

import lzma
import re
from collections.abc import Iterable
from pathlib import Path

from . import debian
from .plan import LabError

STOCK = "linux-image-amd64"
_XZ_MAGIC = b"\xfd7zXZ\0"


class Kernel:
    def __init__(self, package: str = STOCK) -> None:
        self._tree = debian.unpacked(package, _prepare_image)
        self.image = self._tree / "image"

    def modules(self, names: Iterable[str]) -> dict[str, bytes]:
        """Read the named modules, each after those it depends on. Built-in ones need no loading."""
        files = {_module_name(path.name): path for path in self._tree.rglob("*.ko*")}
        listing = next(self._tree.rglob("modules.builtin")).read_text()
        built_in = {_module_name(Path(line).name) for line in listing.split()}
        ordered: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in ordered or name in built_in:
                return
            if name not in files:
                raise LabError(
                    f"The lab's kernel has no module {name!r}.", f"Choose one of those in {self._tree}."
                )
            data = files[name].read_bytes()
            data = lzma.decompress(data) if data.startswith(_XZ_MAGIC) else data
            if depends := re.search(rb"\0depends=([^\0]+)", data):
                for dependency in depends[1].decode().split(","):
                    add(_module_name(dependency))
            ordered[name] = data

        for name in names:
            add(_module_name(name))
        return ordered


def _module_name(file_name: str) -> str:
    return file_name.partition(".")[0].replace("-", "_")


def _prepare_image(tree: Path) -> None:
    """Decompress the kernel here if it is XZ, since doing that under emulation takes seconds."""
    image = next(tree.glob("boot/vmlinuz-*")).read_bytes()
    # The x86 boot protocol gives the number of set-up sectors, and the payload's offset after them.
    payload = image[(image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little") :]
    if payload.startswith(_XZ_MAGIC):
        image = lzma.LZMADecompressor().decompress(payload)
    (tree / "image").write_bytes(image)
