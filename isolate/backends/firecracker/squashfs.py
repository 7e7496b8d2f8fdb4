"""Writing a read-only disk, by handing mksquashfs a tar stream."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import BackendUnavailableError, printable
from ...shared.trees import open_regular
from . import contents

if TYPE_CHECKING:
    from ...images.originals import Attributes


def write(
    label: str,
    root: str,
    files: Mapping[str, tuple[int, int]],
    target: Path,
    originals: Mapping[str, Attributes] | None = None,
) -> None:
    """`files` lie beneath `root`. Each has its mode and owner on the disk, unless it is in `originals`."""
    import click

    argv = [contents.tool("mksquashfs", "squashfs-tools"), "-", str(target), "-tar", "-noappend", "-quiet"]
    # Uncompressed and unpacked, so that the guest reads only what it uses, straight from the host's cache.
    argv += ["-noI", "-noD", "-no-fragments", "-no-progress", "-mem", "64M"]
    has_capabilities = any(given.capabilities for given in (originals or {}).values())
    argv += ["-noX"] if has_capabilities else ["-no-xattrs"]
    form = tarfile.PAX_FORMAT if has_capabilities else tarfile.GNU_FORMAT
    argv += [
        "-mkfs-time",
        "0",
        "-root-time",
        "0",
        "-root-mode",
        "755",
        "-root-uid",
        "0",
        "-root-gid",
        "0",
        "-exit-on-error",
    ]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0) as packer,
        click.progressbar(
            sorted(files), label=f"isolate: building {label}", file=sys.stderr, update_min_steps=100
        ) as paths,
    ):
        assert packer.stdin
        with (
            contextlib.suppress(BrokenPipeError),
            tarfile.open(fileobj=packer.stdin, mode="w|", format=form) as archive,
        ):
            for path in paths:
                _add(archive, root + path, path, *files[path], (originals or {}).get(path))
        packer.stdin.close()
        if packer.wait():
            log.seek(0)
            raise BackendUnavailableError(
                f"mksquashfs could not build {label}: {printable(os.fsdecode(log.read()[-500:]).strip())}",
                f"It takes squashfs-tools 4.5 or later, and free space in {target.parent}.",
            )


def _add(
    archive: tarfile.TarFile, source: str, path: str, mode: int, owner: int, given: Attributes | None
) -> None:
    member = archive.gettarinfo(source, path)
    if member is None or member.isdev():
        return
    member.mode, member.mtime = mode, 0 if member.isdir() else max(0, int(member.mtime))
    member.uid, member.gid, member.uname, member.gname = owner, owner, "", ""
    if given:
        member.uid, member.gid, member.mode = given.uid, given.gid, given.mode
        if given.capabilities:
            value = bytes.fromhex(given.capabilities).decode(errors="surrogateescape")
            member.pax_headers = {"SCHILY.xattr.security.capability": value}
    if member.isreg():
        with open(open_regular(source, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            archive.addfile(member, file)
    else:
        archive.addfile(member)
