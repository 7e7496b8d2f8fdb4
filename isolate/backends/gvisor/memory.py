"""Measuring a gVisor sandbox's memory from the host."""

from __future__ import annotations

import contextlib
import os

from ...linux.meter import Meter, kilobyte_fields
from ...shared import processes


class GvisorMeter(Meter):
    """The processes that the host sees are gVisor's own."""

    sees_workload = False

    _sentry = 0
    _file = ""
    _first_heap = _last_heap = _growth = 0

    def memory_in_use(self, limit: int) -> int:
        """The file that backs all guest memory and tmpfs, plus what gVisor's own heap has grown by."""
        if not self._file:
            self._sentry, self._file = self._find_memory_file()
            self._first_heap = self._last_heap = self._heap()
        heap = self._heap()
        self._growth, self._last_heap = max(0, heap - self._last_heap), heap
        return os.stat(self._file).st_blocks * 512 + max(0, heap - self._first_heap)

    def excuse_runtime(self) -> int:
        self._first_heap += self._growth
        return self._growth

    def _heap(self) -> int:
        return kilobyte_fields(processes.read(f"{self._sentry}/status", self.proc), b"RssAnon:") or 0

    def _find_memory_file(self) -> tuple[int, str]:
        for pid in sorted(self.pids()):
            directory = f"/proc/self/fd/{self.proc}/{pid}/fd"
            with contextlib.suppress(FileNotFoundError, PermissionError):
                for name in sorted(os.listdir(directory), key=int):
                    if os.readlink(f"{directory}/{name}").startswith("/memfd:runsc-memory"):
                        return pid, f"{directory}/{name}"
        from ...errors import UnsupportedError  # the caller measures first, so the watchdog need not load it

        raise UnsupportedError(
            "limits.memory: this runsc's memory cannot be measured from the host. Use another release of "
            "runsc, or set Limits(memory=None)."
        )
