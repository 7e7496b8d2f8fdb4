"""The folders that a project may read when it is run. Its files are untrusted, and name paths of the host."""

from __future__ import annotations

import os
from pathlib import Path

import attrs

from .. import reading
from ..place import Place, UnreadableError


@attrs.frozen
class Folders:
    """Real paths: the project's own, and those that the caller added."""

    own: Path
    others: tuple[Path, ...] = ()

    def hold(self, real: Path) -> bool:
        return any(map(real.is_relative_to, (self.own, *self.others)))

    def check(self, path: str, place: Place | str) -> str:
        """The real path, once it is known to lie in one of them."""
        real = followed(path, place)
        if not self.hold(real):
            raise UnreadableError(
                place,
                f"{described(path)} lies outside the project, {self.own}. Move it in, or name its folder in "
                "readable=[...].",
            )
        return str(real)


def followed(path: str, place: Place | str) -> Path:
    if (real := reading.real_path(path)) is None:
        raise UnreadableError(place, f"{path} has a link that cannot be followed to its end. Remove that.")
    return Path(real)


def described(path: str) -> str:
    real, spelled = os.path.realpath(path), os.path.abspath(path)
    return spelled if real == spelled else f"{spelled}, which leads by a link to {real},"
