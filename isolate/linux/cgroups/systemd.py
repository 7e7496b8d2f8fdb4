"""Asking systemd for a delegated scope. It removes the scope when its last process exits."""

from __future__ import annotations

import os
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Sequence

from . import files
from .delegation import enable_controllers
from .hierarchies import UNIFIED, CgroupMount, directory_of, membership

DEADLINE_SECONDS = 10.0


def delegated_scope(pid: int, name: str, mounts: Sequence[CgroupMount]) -> dict[str, str]:
    """Move a process into a leaf of a new scope, and map the scope's controllers to its directory.

    The map is empty where there is no manager, or it refuses, or it does not answer in time.
    """
    deadline = time.monotonic() + DEADLINE_SECONDS
    unit = f"{name}.scope"
    if not _request(pid, unit):
        return {}
    # The reply only says that a job was queued.
    while (group := membership(pid).get(UNIFIED)) and group.name != unit:
        if time.monotonic() > deadline:
            return {}
        time.sleep(0.002)
    scope = directory_of(mounts, UNIFIED, group) if group else None
    if scope is None:
        return {}
    # The scope must be empty of processes before its children can have controllers.
    os.mkdir(f"{scope}/launcher")
    files.write(f"{scope}/launcher", "cgroup.procs", pid)
    return enable_controllers(scope)


def _request(pid: int, unit: str) -> bool:
    if os.geteuid() == 0:
        manager, bus, env = "--system", "/run/dbus/system_bus_socket", {}
    else:
        runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
        manager, bus, env = "--user", f"{runtime}/bus", {"XDG_RUNTIME_DIR": runtime}
    busctl = shutil.which("busctl", path="/usr/bin:/bin") or shutil.which("busctl")
    if busctl is None or not os.path.isdir("/run/systemd/system") or not _shares_our_pids(bus):
        return False
    properties = [
        ["Description", "s", "isolate sandboxes"],
        ["PIDs", "au", "1", str(pid)],
        ["Delegate", "b", "true"],
        ["CollectMode", "s", "inactive-or-failed"],
    ]
    argv = [busctl, manager, "--allow-interactive-authorization=no", "--", "call"]
    argv += ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    argv += ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties))]
    argv += [word for row in properties for word in row] + ["0"]
    try:
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=DEADLINE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def _shares_our_pids(bus: str) -> bool:
    """Say whether a bus is up in our PID namespace. Outside it, our number names another process."""
    credentials = struct.Struct("iII")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(bus)
        except OSError:
            return False
        peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(peer)[0])
