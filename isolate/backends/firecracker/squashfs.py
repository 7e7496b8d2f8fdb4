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

from ...errors import BackendUnavailableError, printable
from ...shared.trees import open_regular
from . import contents


def write(label: str, root: str, files: Mapping[str, tuple[int, int]], target: Path) -> None:
    """`files` lie beneath `root`. Each has the mode and the owner that it gets on the disk."""
    import click

    argv = [contents.tool("mksquashfs", "squashfs-tools"), "-", str(target), "-tar", "-noappend", "-quiet"]
    # Uncompressed and unpacked, so that the guest reads only what it uses, straight from the host's cache.
    argv += ["-noI", "-noD", "-no-fragments", "-no-xattrs", "-no-progress", "-mem", "64M"]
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
            tarfile.open(fileobj=packer.stdin, mode="w|", format=tarfile.GNU_FORMAT) as archive,
        ):
            for path in paths:
                _add(archive, root + path, path, *files[path])
        packer.stdin.close()
        if packer.wait():
            log.seek(0)
            raise BackendUnavailableError(
                f"mksquashfs could not build {label}: {printable(os.fsdecode(log.read()[-500:]).strip())}",
                f"It takes squashfs-tools 4.5 or later, and free space in {target.parent}.",
            )


def _add(archive: tarfile.TarFile, source: str, path: str, mode: int, owner: int) -> None:
    member = archive.gettarinfo(source, path)
    if member is None or member.isdev():
        return
    member.mode, member.mtime = mode, 0 if member.isdir() else max(0, int(member.mtime))
    member.uid, member.gid, member.uname, member.gname = owner, owner, "", ""
    if member.isreg():
        with open(open_regular(source, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            archive.addfile(member, file)
    else:
        archive.addfile(member)
