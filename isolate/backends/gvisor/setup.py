"""`isolate setup gvisor`."""

from __future__ import annotations

import os
import re

from ..support import download

RELEASES = "https://storage.googleapis.com/gvisor/releases/release"
VERSION = "latest"


def install(url: str, version: str) -> None:
    """Current releases need the helpers in gvisor-bin beside `runsc`."""
    with download.installing("runsc") as target:
        download.unpack_release(
            f"{url}/{version}/{os.uname().machine}/gvisor.tar.bz2",
            ".sha512",
            "sha512",
            target,
            lambda name: name if re.fullmatch(r"runsc|gvisor-bin/\w[\w.-]*", name) else None,
        )
