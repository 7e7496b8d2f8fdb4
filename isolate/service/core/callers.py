"""Who is asking, and how much they may hold."""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from .refusal import Refusal


class Holding(NamedTuple):
    """Sandboxes, and the sum of their limits in bytes. One with no limit on memory counts as infinite."""

    sandboxes: int = 0
    memory: float = 0
    disk: float = 0


@attrs.frozen(kw_only=True)
class Ceilings:
    """`memory` counts running sandboxes, and the others paused ones too. `disk` adds snapshots and marks."""

    sandboxes: int | None = None
    memory: int | None = None
    disk: int | None = None

    def check(self, held: Holding, more: Holding, *, status: int, whose: str) -> None:
        for name, has, wants in zip(Holding._fields, held, more, strict=True):
            most = getattr(self, name)
            if wants and most is not None and has + wants > most:
                raise Refusal(
                    status,
                    f"{whose} ceiling on {name} is {_amount(name, most)}: {_amount(name, has)} in use, and "
                    f"this needs {_amount(name, wants)}. {_REMEDIES[name]}, or have the ceiling raised in "
                    "the server's configuration.",
                )


_REMEDIES = {
    "sandboxes": "Destroy a sandbox",
    "memory": "Set a lower limits.memory, pause or destroy a sandbox",
    "disk": "Set a lower limits.disk, destroy a sandbox or a snapshot",
}


def _amount(name: str, amount: float) -> str:
    if name == "sandboxes":
        return str(amount)
    return "an unlimited amount" if amount == math.inf else f"{math.ceil(amount / 2**20)} MiB"


@attrs.frozen
class Caller:
    """
    Attributes:
        name: Who owns what it makes. It outlasts a change of token.
        trusted: Whether it may name anything of the host's. Only the client on the Unix socket is.
        policies: The named policies that it may pick, if not all.
    """

    name: str
    trusted: bool = False
    ceilings: Ceilings = Ceilings()
    policies: frozenset[str] | None = None


LOCAL = Caller("local", trusted=True)
