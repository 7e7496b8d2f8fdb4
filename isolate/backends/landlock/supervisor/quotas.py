"""Measuring the sandbox's share of the host while it runs."""

from __future__ import annotations

import time

from ....guest import workload
from ....linux import disk_usage
from ....linux.process_tree import ProcessTree

_SHORTEST_PAUSE = 0.2
# A large tree is looked at less often, so that looking takes no more than a sixth of a core.
_PAUSE_PER_LOOK = 5
# So that one file which the kernel has stopped at the limit does not cost the whole sandbox.
_LEEWAY = 256 * 1024


def watch(family: ProcessTree, top: str, disk: int, processes: int | None, spare: int) -> None:
    """Return when a limit has been passed, having said which."""
    most = disk + _LEEWAY
    pause = _SHORTEST_PAUSE
    while True:
        time.sleep(pause)
        began = time.thread_time()
        table = family.table()
        if processes and sum(process.threads for process in table.values()) > processes + spare:
            workload.complain(f"the sandbox was destroyed: it passed limits.processes, which is {processes}.")
            return
        if (
            disk_usage.usage(most, disk_usage.files(top), disk_usage.unnamed_files("/proc", table, top))
            > most
        ):
            workload.complain(f"the sandbox was destroyed: it passed limits.disk ({disk / 2**20:g} MiB).")
            return
        pause = max(_SHORTEST_PAUSE, (time.thread_time() - began) * _PAUSE_PER_LOOK)
