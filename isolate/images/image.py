"""An image, ready to be a sandbox's root."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import attrs


@attrs.frozen
class Image:
    """`digest` is that of the image's config, or for a root directory (`cached` is false) of its path."""

    digest: str
    root: Path
    env: Mapping[str, str] = attrs.field(hash=False, repr=False)
    cached: bool


class Defect(Exception):
    """What is wrong with an image's content. The caller gets it as a `PolicyError` naming the image."""

    def __init__(self, cause: str, remedy: str = "Build, save or download the image again.") -> None:
        super().__init__(f"{cause}. {remedy}")
