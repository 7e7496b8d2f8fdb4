"""What has to travel which way, given both sides now and as they last agreed. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from ...plan.layout import ancestors
from ...shared.replica import CLOSED

if TYPE_CHECKING:
    from ...shared.messages import Stamp


@attrs.define
class Side:
    """One side's files: as they were when both agreed, and at the last survey."""

    agreed: dict[str, Stamp] = attrs.field(factory=dict)
    now: dict[str, Stamp] = attrs.field(factory=dict)

    def see(self, survey: Mapping[str, Stamp]) -> list[str]:
        """Take in a survey. Return the directories that could not be listed, which count as unchanged."""
        closed = {path for path, stamp in survey.items() if stamp[0] == CLOSED}
        self.now = dict(survey)
        if closed:
            self.now = {path: stamp for path, stamp in survey.items() if not is_beneath(path, closed)}
            self.now |= {path: stamp for path, stamp in self.agreed.items() if is_beneath(path, closed)}
        return sorted(closed)

    def changed(self) -> set[str]:
        if self.now == self.agreed:
            return set()
        return {path for path, _ in self.now.items() ^ self.agreed.items()}

    def kind(self, path: str) -> str | None:
        return self.now[path][0] if path in self.now else None

    def settle(self, path: str, stamp: Stamp | None) -> None:
        for files in (self.agreed, self.now):
            if stamp:
                files[path] = stamp
            else:
                files.pop(path, None)


def is_beneath(path: str, tops: set[str]) -> bool:
    """Whether it is one of `tops`, or lies in one."""
    return not tops.isdisjoint((path, *ancestors(path), ""))


@attrs.frozen
class Moves:
    """`disputed` are different things under one name. `revived` were deleted here and changed there."""

    pull: set[str]
    push: set[str]
    disputed: set[str]
    revived: set[str]


def decide(host: Side, guest: Side) -> Moves:
    """A change wins over a deletion. Of a directory's two modes, the host's wins."""
    ours, theirs = _with_lost_parents(host, guest), _with_lost_parents(guest, host)
    moves = Moves(theirs - ours, ours - theirs, set(), set())
    for path in ours & theirs:
        kinds = host.kind(path), guest.kind(path)
        if None in kinds:
            (moves.pull if kinds[1] else moves.push).add(path)
            if "file" in kinds or "link" in kinds:
                moves.revived.add(path)
        elif kinds == ("directory", "directory"):
            moves.push.add(path)
        else:
            moves.disputed.add(path)
    return moves


def _with_lost_parents(side: Side, other: Side) -> set[str]:
    """What has changed on `side`, with the directories that those files need and `other` no longer has."""
    changed = side.changed()
    parents = {parent for path in changed if path in side.now for parent in ancestors(path)}
    return changed | {parent for parent in parents if other.kind(parent) != "directory"}
