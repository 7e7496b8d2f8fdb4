"""Finding a cgroup v2 directory that is ours to make groups in.

Two rules of the kernel shape this. A group that gives controllers to its children cannot hold
processes, unless it is the root. And moving a process takes write access to `cgroup.procs` in the
nearest group that contains both ends of the move.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from ...errors import BackendUnavailableError
from . import files
from .hierarchies import UNIFIED, CgroupMount, directory_of, unified_group_at

CONTROLLERS = ("memory", "pids", "cpu")
VARIABLE = "ISOLATE_CGROUP"

_LIMIT_FILES = (
    "memory.max",
    "memory.high",
    "memory.swap.max",
    "pids.max",
    "cpu.max",
    "io.max",
    "cpuset.cpus",
    "cpuset.mems",
)


def named(value: str, mounts: Sequence[CgroupMount], own: PurePosixPath | None) -> dict[str, str]:
    """Take the directory that the user named, or say why it cannot serve."""

    def unusable(why: str, remedy: str) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"{VARIABLE} names {value!r}, which {why}.", f"{remedy}, or unset {VARIABLE}."
        )

    directory = os.path.realpath(value)
    group = unified_group_at(mounts, directory)
    if own is None or group is None or not os.path.isdir(directory):
        raise unusable("is not a cgroup v2 directory", "Name a directory on a cgroup2 mount")
    if not _writable(directory):
        raise unusable(
            "this user cannot write to",
            "Give the user that directory, its cgroup.procs and its cgroup.subtree_control",
        )
    common = directory_of(mounts, UNIFIED, PurePosixPath(os.path.commonpath([own, group])))
    if common is None or not _writable(f"{common}/cgroup.procs"):
        raise unusable(
            f"this user cannot move processes into from the cgroup {own}",
            "Start this program in a child group of that directory",
        )
    try:
        if os.path.exists(f"{directory}/cgroup.type") and files.members(directory):  # The root has no type.
            raise unusable(
                "holds processes, so it cannot give controllers to groups beneath it",
                "Move those processes to a child group",
            )
        directories = enable_controllers(directory)
    except OSError as error:
        raise unusable(f"cannot be read ({error.strerror})", "Give the user that directory") from error
    if not directories:
        raise unusable(
            "cannot give groups the memory, pids or cpu controller",
            "Enable them in its parent's cgroup.subtree_control, and let the user write to its own",
        )
    return directories


def inherited(directory: str) -> dict[str, str]:
    """Use the caller's own group, or the delegated unit of which it is a plain leaf."""
    if not os.path.exists(f"{directory}/cgroup.type"):
        # The root was delegated to nobody, so it is used as it stands.
        return _enabled(directory) if _can_populate(directory) else {}
    unit = os.path.dirname(directory)
    # An init.scope shows that the unit was delegated to a service manager and not to us.
    if not _is_delegated(unit) or os.path.exists(f"{unit}/init.scope") or not _can_populate(unit):
        return {}
    if _has_limits(directory) or files.members(unit):
        return {}  # Groups beside the caller's would escape its limits, or could have no controllers.
    return enable_controllers(unit)


def enable_controllers(directory: str) -> dict[str, str]:
    """Give a delegated group's children every controller that it can, and map those to the group."""
    offered = files.read(directory, "cgroup.controllers").split()
    enabled = _enabled(directory)
    for controller in CONTROLLERS:
        if controller in offered and controller not in enabled:
            # One at a time: `cpu` alone is refused while a real-time process is about.
            with suppress(OSError):
                files.write(directory, "cgroup.subtree_control", f"+{controller}")
    return _enabled(directory)


def _enabled(directory: str) -> dict[str, str]:
    enabled = files.read(directory, "cgroup.subtree_control").split()
    return {controller: directory for controller in CONTROLLERS if controller in enabled}


def _writable(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)


def _can_populate(directory: str) -> bool:
    return _writable(directory) and _writable(f"{directory}/cgroup.procs")


def _is_delegated(directory: str) -> bool:
    """Look for the mark that systemd puts on a unit with Delegate=yes."""
    for attribute in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(directory, attribute) == b"1"
    return False


def _has_limits(directory: str) -> bool:
    """A file that sets none is empty, or begins with "max"."""
    present = (name for name in _LIMIT_FILES if os.path.exists(f"{directory}/{name}"))
    return any(files.read(directory, name).split()[:1] not in ([], ["max"]) for name in present)
