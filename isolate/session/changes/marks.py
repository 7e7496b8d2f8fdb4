"""Points in time. A mark keeps the files' content, so that a patch can start from it."""

from __future__ import annotations

import posixpath
import time
from typing import TYPE_CHECKING

from ...plan.layout import ancestors
from ..drivers.steps import Op, offload
from ..files import transfer

if TYPE_CHECKING:
    from ..running import RunningSandbox
    from .contents import Kept

_ROOM = 1 << 30
# A mark shares earlier marks' stores for the files that have not changed. Each holds a descriptor.
_MOST_STORES = 8
# A file written again within one tick of the kernel's clock would keep its times, and pass for unchanged.
_TICK = 0.011


class Mark:
    """A point in time, from `mark()`. It holds a copy of the files, in a temporary file on the host."""

    def __init__(self, owner: object, files: dict[str, object], kept: dict[str, Kept | int]) -> None:
        self._owner, self._files, self._kept = owner, files, kept

    def __repr__(self) -> str:
        return f"<Mark of {len(self._files)} files>"


def shown(running: RunningSandbox, paths: list[str]) -> list[str]:
    """Those that a patch may hold. Git refuses its own folder, where a file could also be a hook."""
    hidden = set(transfer.hidden_paths(running.plan))
    return [
        path
        for path in paths
        if "/.git/" not in posixpath.join(path.lower(), "") and hidden.isdisjoint((path, *ancestors(path)))
    ]


def take(running: RunningSandbox, owner: object, files: dict[str, object], last: Mark | None) -> Op[Mark]:
    from .contents import Kept, fetch

    same = {
        path: content
        for path, content in (last._kept.items() if last else ())
        if last and isinstance(content, Kept) and files.get(path) == last._files[path]
    }
    if len({content.store for content in same.values()}) >= _MOST_STORES:
        same = {}

    def size(path: str) -> int:
        match files[path]:
            case (_, int(size), _, _):
                return size
        return 0

    # The smallest go first, since a patch is more often about source than about data.
    wanted = sorted(shown(running, [path for path in files if path not in same]), key=size)
    began = time.monotonic()
    new = yield from fetch(running, wanted, _ROOM - sum(content.size for content in same.values()))
    if new and (rest := began + _TICK - time.monotonic()) > 0:
        yield from offload(lambda: time.sleep(rest))
    return Mark(owner, files, same | new)
