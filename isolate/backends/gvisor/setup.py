"""`isolate setup gvisor`."""

from __future__ import annotations

import os
import re

from ..support import download
from .runsc import Runsc

RELEASES = "https://storage.googleapis.com/gvisor/releases/release"
VERSION = "20261012.0"
# The SHA-512 of that release's gvisor.tar.bz2. Change the three together.
DIGESTS = {
    "x86_64": "9606445eed5aedfcf05310e7ccef61d994089914c6622fc82624c24d2b18db1b"
    "2210f40e40a7be27b8b7772859de7d95c501b4eba66423053c960bf671377c5e",
    "aarch64": "2fe7425abd16ad6ca649ab9bc3d7e8e76756834d86ffcc08dbe97c82c3b7262a"
    "7d6401f23632f2b296649cc1408b560416b2ab65a4043aa123fc7b90f3a1b2e2",
}


def install(url: str, version: str) -> download.Checksum:
    """Returns what the download was checked against."""
    version = version.removeprefix("release-")  # as its tag spells it
    folder = f"{url.rstrip('/')}/{version}/{os.uname().machine}"
    archive = f"{folder}/gvisor.tar.bz2"
    with download.installing("runsc") as target:
        try:
            if VERSION in (version, f"{version}.0"):
                checksum = download.pinned("sha512", DIGESTS)
            else:
                checksum = download.published("sha512", f"{archive}.sha512")
        except download.NotPublished:
            # Until July 2026 a release was loose programs, and runsc needed no other.
            checksum = download.published("sha512", f"{folder}/runsc.sha512")
            download.fetch_program(f"{folder}/runsc", checksum, target / "runsc")
        else:
            download.unpack_release(archive, checksum, target, _wanted)
        Runsc.find(str(target / "runsc"))  # one that is too old must not replace one that works
    return checksum


def _wanted(name: str) -> str | None:
    """runsc needs the helpers in gvisor-bin beside it."""
    return name if re.fullmatch(r"runsc|gvisor-bin/\w[\w.-]*", name) else None
