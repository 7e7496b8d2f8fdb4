"""Choosing where a fork server's groups go, and making them there."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from ...errors import BackendUnavailableError
from . import delegation, files, io, systemd
from .group import Cgroup, CgroupV1, CgroupV2
from .hierarchies import UNIFIED, CgroupMount, directory_of, membership, visible_mounts

# A token is the launcher's PID, by which a sweep spares a living server's groups, then random digits.
_OUR_NAME = re.compile(r"isolate-(?P<pid>[0-9a-f]{6})[0-9a-f]{12}-")
_STALE_SECONDS = 60


class CgroupParent:
    """The directories beneath which the groups of one fork server's sandboxes are made.

    Only that server's descendants are sure to be able to join the groups.
    """

    def __init__(self, kind: type[Cgroup], directories: Mapping[str, str], prefix: str) -> None:
        self._kind = kind
        self._directories = directories
        self.paths: tuple[str, ...] = tuple(dict.fromkeys(directories.values()))
        self.prefix = prefix

    @classmethod
    def find(cls, launcher_pid: int) -> CgroupParent | None:
        """Take the best place that the host gives. The launcher must have no children yet."""
        name = f"isolate-{launcher_pid:06x}{os.urandom(6).hex()}"
        mounts = visible_mounts()
        own = membership(os.getpid())
        if value := os.environ.get(delegation.VARIABLE):
            parent = cls(CgroupV2, delegation.named(value, mounts, own.get(UNIFIED)), f"{name}-")
        else:
            v1 = _writable_v1(mounts, own)
            # A controller serves one version at a time, and memory is the one that matters most.
            v2 = {} if "memory" in v1 else _delegated_v2(mounts, own, launcher_pid, name)
            if not v1 and not v2:
                return None
            parent = cls(CgroupV2 if v2 else CgroupV1, v2 or v1, f"{name}-")
        for path in parent.paths:
            _sweep(path)
        return parent

    def create(
        self,
        name: str,
        *,
        memory: int | None,
        processes: int | None,
        cpus: float | None,
        with_io: bool = False,
    ) -> Cgroup | None:
        """Make a group with these limits, or return None if it would hold none of them."""
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"A cgroup's name takes letters, digits, '_', '.' and '-', not {name!r}.")
        limits = {"memory": memory, "pids": processes, "cpu": cpus, io.V1: with_io or None}
        if not with_io and all(limits[controller] is None for controller in self._directories):
            return None
        directories = {**self._directories, **(self._enable_io() if with_io else {})}
        group = self._kind(
            {
                controller: f"{directory}/{self.prefix}{name}"
                for controller, directory in directories.items()
                # Memory is counted even when it is not limited.
                if controller in ("memory", io.V2) or limits[controller] is not None
            }
        )
        try:
            group.make(memory, processes, cpus)
        except OSError as error:
            raise BackendUnavailableError(
                f"Cannot set up a {group.mechanism} group: {error}.",
                f"Check that {', '.join(self.paths)} can take new groups from this user, "
                f"or name a delegated cgroup v2 directory in {delegation.VARIABLE}.",
            ) from error
        if not (group.holds or with_io):
            group.remove()
            return None
        return group

    def _enable_io(self) -> dict[str, str]:
        """v2 can tell whose pages it writes back only if it also counts their memory."""
        if self._kind is CgroupV2 and (directory := self._directories.get("memory")):
            with suppress(OSError):
                files.write(directory, "cgroup.subtree_control", f"+{io.V2}")
                return {io.V2: directory}
        return {}


def _writable_v1(mounts: Sequence[CgroupMount], own: Mapping[str, PurePosixPath]) -> dict[str, str]:
    names = (*delegation.CONTROLLERS, io.V1)
    found = {name: directory_of(mounts, name, own[name]) for name in names if name in own}
    return {
        name: directory
        for name, directory in found.items()
        if directory and os.access(directory, os.W_OK, effective_ids=True)
    }


def _delegated_v2(
    mounts: Sequence[CgroupMount], own: Mapping[str, PurePosixPath], launcher_pid: int, name: str
) -> dict[str, str]:
    directory = directory_of(mounts, UNIFIED, own[UNIFIED]) if UNIFIED in own else None
    if directory is None or all(controller in own for controller in delegation.CONTROLLERS):
        return {}  # v2 is not mounted, or v1 has all the controllers.
    try:
        return delegation.inherited(directory) or systemd.delegated_scope(launcher_pid, name, mounts)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return {}  # The host does not allow it after all.
        raise BackendUnavailableError(
            f"Cannot prepare a delegated cgroup: {error}.",
            f"Name a delegated cgroup v2 directory in {delegation.VARIABLE}.",
        ) from error


def _sweep(directory: str) -> None:
    """Remove the groups that a dead server of this user left. The kernel refuses those in use."""
    with suppress(OSError):
        for name in os.listdir(directory):
            match = _OUR_NAME.match(name)
            if match is None or os.path.exists(f"/proc/{int(match['pid'], 16)}"):
                continue
            with suppress(OSError):
                status = os.stat(f"{directory}/{name}")
                # A server in another PID namespace looks dead, so age protects its new groups.
                if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _STALE_SECONDS:
                    os.rmdir(f"{directory}/{name}")
