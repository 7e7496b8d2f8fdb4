"""Which replica gets a new sandbox."""

from __future__ import annotations

import random
from collections.abc import AsyncGenerator

from .answers import Answers
from .peers import Peers
from .pods import Pods

# The emptiest of a few is nearly as good as the emptiest of all, and a burst does not go to one replica.
_ASKED_FIRST = 2
# The client's connection is to this replica, so a sandbox here saves a hop.
_WORTH_OF_STAYING = 0.01


class Placement:
    def __init__(self, pods: Pods, peers: Peers, answers: Answers) -> None:
        self._pods, self._peers, self._answers = pods, peers, answers

    async def candidates(self) -> AsyncGenerator[int, None]:
        """The best first. The rest of the replicas are asked only if none of the first few has room."""
        others = [ordinal for ordinal in self._peers.others() if self._pods.known[ordinal].is_ready]
        random.shuffle(others)
        first = await self._peers.ask_each(others[:_ASKED_FIRST], "fullness")
        if (own := self._answers.fullness()) is not None:
            first[self._pods.me] = own - _WORTH_OF_STAYING
        for ordinal in sorted(first, key=first.__getitem__):
            yield ordinal
        rest = await self._peers.ask_each(others[_ASKED_FIRST:], "fullness")
        for ordinal in sorted(rest, key=rest.__getitem__):
            if rest[ordinal] < 1:
                yield ordinal
