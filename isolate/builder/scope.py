"""What an instruction sees of the stage that it is in."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from ..formats.place import Place
from ..session.drivers.steps import Op
from .config import Config
from .sources import Source
from .steps import Files, Steps
from .variables import Expander


@attrs.define
class Scope:
    """`origin` gives what a `from` names, or with no name the context. It may have to build a stage."""

    steps: Steps
    files: Files
    config: Config
    args: dict[str, str]
    escape: str
    origin: Callable[[str, Place], Op[Files | Source]]

    @property
    def variables(self) -> dict[str, str]:
        return self.args | self.config.env

    def expander(self, place: Place) -> Expander:
        return Expander(self.variables, self.escape, place)
