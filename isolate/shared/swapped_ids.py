"""The id map in which root and one user trade places, so that the caller's own id becomes that user's."""

from __future__ import annotations

IDS = 65536


def swap(id: int, user: int) -> int:
    return user if id == 0 else 0 if id == user else id


def extents(user: int, count: int = IDS) -> list[tuple[int, int, int]]:
    """For the first `count` ids, as in /proc/PID/uid_map. The id 0 has an extent to itself on both sides."""
    found = {(0, user, 1), (user, 0, 1), (1, 1, user - 1), (user + 1, user + 1, count - user - 1)}
    return sorted(extent for extent in found if extent[2] > 0)
