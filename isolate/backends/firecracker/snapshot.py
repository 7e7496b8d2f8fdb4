"""Saving a running microVM: its memory, its devices, and the disks that a copy could not share."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack

from ...errors import BackendUnavailableError
from ...plan.layout import Bind
from ..support.checkpoint_files import CheckpointFiles
from . import control, temporary_files
from .machine import MEMORY, STATE, Machine, Silence
from .spec import MIB

# Where the VMM writes. A restored one has `STATE` and `MEMORY` already. Memory goes to the host's disk.
_NEW_STATE, _OUTLET = "new-state", "outlet"
_LARGEST_STATE = 16 * MIB
_SLOWEST_MIB_PER_SECOND = 4


def outlet(id: str, until_launched: ExitStack) -> Bind:
    """An empty file that every VMM is given as it starts, since none can be handed to it later."""
    return Bind(_OUTLET, temporary_files.make(f"{id}-{_OUTLET}", until_launched), False, writable=True)


def save(machine: Machine, drives: Sequence[Bind], memory_mib: int, reply_timeout: float) -> CheckpointFiles:
    """The guest goes on afterwards, but without its connection to the host."""
    home = machine.jail.home
    try:
        with CheckpointFiles().being_filled() as saved_files, ExitStack() as afterwards:
            afterwards.callback(lambda: machine.thaw(time.monotonic() + reply_timeout))
            machine.freeze(time.monotonic() + reply_timeout)
            afterwards.callback(_empty_outlet, home)
            with machine.paused(reply_timeout):
                machine.write_snapshot(
                    _NEW_STATE, _OUTLET, reply_timeout + memory_mib / _SLOWEST_MIB_PER_SECOND
                )
                # A root disk that was built anew since the start has left the cache.
                for drive in drives:
                    if drive.writable or not os.path.exists(drive.source):
                        saved_files.keep(drive.path, home)
            saved_files.keep(_NEW_STATE, home, _LARGEST_STATE, under=STATE)
            saved_files.keep(_OUTLET, home, memory_mib * MIB, under=MEMORY)
            os.unlink(_NEW_STATE, dir_fd=home)
    except (control.Refusal, Silence) as error:
        raise BackendUnavailableError(
            f"Firecracker could not take a snapshot: {error}. {machine.last_words()}",
            "It needs room for all of limits.memory in the cache. Free some, or set ISOLATE_CACHE.",
        ) from None
    return saved_files


def _empty_outlet(home: int) -> None:
    os.close(os.open(_OUTLET, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=home))
