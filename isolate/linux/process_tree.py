"""The descendants of one subreaper, picked out of a /proc that the whole host shares."""

from __future__ import annotations

import os

from ..shared import processes
from ..shared.processes import Process


class ProcessTree:
    """A process is born into it or not, and stays so: orphans go to `ancestor`, a member only if asked."""

    def __init__(self, proc: int, ancestor: int, *, with_ancestor: bool = False) -> None:
        self._proc = proc
        self._with_ancestor = with_ancestor
        self._ancestor = ancestor
        first = self._read(ancestor)
        if first is None:
            raise ProcessLookupError(f"process {ancestor} is not in /proc")
        self._founded = first.started
        self._verdicts: dict[tuple[str, int], bool] = {}

    def includes(self, pid: int) -> bool:
        """`pid` may also be a thread's id."""
        while (verdict := self._trace(pid)) is None:
            pass
        return verdict

    def open(self, pid: int) -> int:
        """A descriptor of a member's directory. Unlike its number, that never comes to mean another."""
        try:
            fd = os.open(str(pid), os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
        except PermissionError:
            raise ProcessLookupError(f"process {pid} is not the sandbox's") from None
        if self.includes(pid) and processes.read("stat", fd):
            return fd
        os.close(fd)
        raise ProcessLookupError(f"process {pid} is not the sandbox's")

    def table(self) -> dict[int, Process]:
        # A number that is used again gets a new inode, so each of the host's processes is judged once.
        with os.scandir(f"/proc/self/fd/{self._proc}") as entries:
            present = [(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()]
        known = self._verdicts
        verdicts = {key: known[key] if key in known else self.includes(int(key[0])) for key in present}
        self._verdicts = verdicts
        members = (self._read(int(name)) for (name, _), is_member in verdicts.items() if is_member)
        return {process.pid: process for process in members if process}

    def _trace(self, pid: int) -> bool | None:
        """Follow the line of parents. None if one of them went away meanwhile."""
        process = self._read(pid)
        if process and pid == self._ancestor:
            return self._with_ancestor and process.started == self._founded
        while process and process.started >= self._founded:
            if process.parent == self._ancestor:
                return True
            parent = self._read(process.parent)
            # Only if it is still the parent was that number the parent's when it was read.
            again = self._read(process.pid)
            if again is None or (again.parent, again.started) != (process.parent, process.started):
                return None
            process = parent
        return False

    def _read(self, pid: int) -> Process | None:
        stat = processes.read(f"{pid}/stat", self._proc)
        return Process(pid, stat) if stat else None
