"""Measuring a gVisor sandbox's memory from the host."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ...errors import UnsupportedError
from ...linux.meter import Meter, kilobyte_fields
from ...shared import processes


class GuestMemory:
    """The file that backs all guest memory and tmpfs, plus what gVisor's own heap has grown by."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._sentry = 0
        self._file = ""
        self._first_heap = 0
        self._heap_while_saving: int | None = None

    def __call__(self) -> int:
        if not self._file:
            self._sentry, self._file = self._find_memory_file()
            self._first_heap = self._heap()
        heap = self._heap_while_saving or self._heap()
        return os.stat(self._file).st_blocks * 512 + max(0, heap - self._first_heap)

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """Around a checkpoint: what gVisor takes for that is not the guest's doing."""
        before = self._heap_while_saving = self._heap()
        try:
            yield
        finally:
            self._first_heap += max(0, self._heap() - before)
            self._heap_while_saving = None

    def _heap(self) -> int:
        return kilobyte_fields(processes.read(f"{self._sentry}/status", self._meter.proc), b"RssAnon:") or 0

    def _find_memory_file(self) -> tuple[int, str]:
        for pid in sorted(self._meter.pids()):
            directory = f"/proc/self/fd/{self._meter.proc}/{pid}/fd"
            with contextlib.suppress(FileNotFoundError, PermissionError):
                for name in sorted(os.listdir(directory), key=int):
                    if os.readlink(f"{directory}/{name}").startswith("/memfd:runsc-memory"):
                        return pid, f"{directory}/{name}"
        raise UnsupportedError(
            "limits.memory: this runsc's memory cannot be measured from the host. Use another release of "
            "runsc, or set Limits(memory=None)."
        )
