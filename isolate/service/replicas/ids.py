"""A sandbox's id begins with the ordinal of the replica that made it, and a mark of its process."""

from __future__ import annotations

import re
import secrets

MOST_REPLICAS = 16**3
_ID = re.compile(r"[0-9a-f]{20}")


class Ids:
    def __init__(self, ordinal: int) -> None:
        self._prefix = f"{ordinal:03x}{secrets.token_hex(1)}"

    def new(self) -> str:
        return self._prefix + secrets.token_hex(8)[1:]

    def is_of_this_process(self, id: str) -> bool:
        """Wrong for one earlier process in 256, so it only chooses the words of an error."""
        return id.startswith(self._prefix)


def maker_of(name_or_id: str) -> int | None:
    return int(name_or_id[:3], 16) if _ID.fullmatch(name_or_id) else None
