"""Who is killed first when memory runs out: any of the workload's processes, before the agent."""

from __future__ import annotations

import os

from ..shared import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PATH = "/proc/self/oom_score_adj"
_FIRST_IN_LINE = "1000"
_ROOM_FOR_A_FORK = 4 * 1024 * 1024
_READ_AND_WRITE, _PRIVATE_ANONYMOUS_POPULATED = 0x3, 0x8022

_agents = -1


def raise_own() -> None:
    """Only a dumpable process can."""
    libc.write_setting(_PATH, _FIRST_IN_LINE)


def open_agents() -> None:
    """For `raised_for`, while the agent is still dumpable."""
    global _agents
    _agents = os.open(_PATH, os.O_RDWR)


def make_room() -> None:
    """If a fork would use up the memory, let that happen now, while the agent is still last in line."""
    room = libc.call("mmap", None, _ROOM_FOR_A_FORK, _READ_AND_WRITE, _PRIVATE_ANONYMOUS_POPULATED, -1, 0)
    libc.call("munmap", room, _ROOM_FOR_A_FORK)


def raised_for(fork: Callable[[], int]) -> int:
    """Fork a child that must never be dumpable, and so has to inherit the score that it is to pass on.

    Meanwhile the agent is in line too, and is larger than most commands. See `make_room`.
    """
    usual = os.pread(_agents, 16, 0)
    os.write(_agents, _FIRST_IN_LINE.encode())
    try:
        return fork()
    finally:
        os.write(_agents, usual)
