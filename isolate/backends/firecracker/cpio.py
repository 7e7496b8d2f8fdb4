"""The kernel's initramfs format. Archives may simply be joined, and the kernel unpacks them all."""

from __future__ import annotations

import os
import stat

from ...plan.layout import ancestors


class Archive:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._directories: set[str] = set()

    def add(self, name: str, content: bytes, mode: int = stat.S_IFREG | 0o755) -> None:
        for parent in sorted(set(ancestors(name)) - self._directories):
            self._directories.add(parent)
            self._parts += _member(parent, b"", stat.S_IFDIR | 0o755)
        self._parts += _member(name, content, mode)

    def to_bytes(self) -> bytes:
        return b"".join([*self._parts, *_member("TRAILER!!!", b"", 0)])


def _member(name: str, content: bytes, mode: int) -> list[bytes]:
    encoded = os.fsencode(name) + b"\0"
    # Inode, mode, owner, group, links, time, size, four device numbers, the name's size, checksum.
    header = b"070701" + b"%08x" * 13 % (0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(encoded), 0)
    return [header, encoded, bytes(-len(header + encoded) % 4), content, bytes(-len(content) % 4)]
