"""The guest's PID 1. It builds the same root as on a shared kernel, and runs the agent in a PID namespace.

Its orders follow the bundle on stdin. Its stdout is the console. It alone stays privileged, to freeze the
sandbox for a snapshot and to give a copy its own entropy and the right time.
"""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import select
import struct
import time

from ...guest import agent, confine, storage, workload
from ...linux import mounts, namespaces
from ...shared import libc, plain
from ...shared.c_modules import socket
from ..support.launcher import child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..support.messages import VmOrders

PORT, ORDERS_PORT = 1024, 1025
# Whether to freeze; and if not, the time and a seed.
ORDER = struct.Struct("!?Q32s")
LISTENING = "isolate: listening"
LACKS = "isolate: the kernel lacks"
# After a restore, Firecracker may confirm a connection that no one has accepted. This byte proves one.
GREETING = b"!"

# Where the mounts' copies are while the root is built. Afterwards only the agent has a way to write there.
MIRROR = "/.isolate/mirror"
MIRROR_FD, OOM_COUNTER_FD = 100, 101

IMAGE = "/.isolate/image"
_DISK = "/.isolate/disk"
_CGROUPS = "/.isolate/cgroups"
_GROUP = f"{_CGROUPS}/sandbox"
_HOST_CID = 2
_MS_RDONLY = 1
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 28, 4
_RB_AUTOBOOT = 0x01234567
_FIRST_IN_LINE = -20
_OPEN_FILES = (4096, 524288)


def main() -> int:
    try:
        with open(0, "rb", closefd=False) as stdin:
            orders: VmOrders = plain.decode(stdin.read())
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _seed(orders["seed"])
        orders["seed"] = b""  # the agent has no use for it
        listener = _needing("vmw_vsock_virtio_transport", lambda: _listen(ORDERS_PORT))
        _make_mount_points(orders["mount_points"])
        _needing("the cgroup v2 controllers memory and pids", lambda: _make_cgroup(orders["cgroup"]))
        # The kernel's own threads stay out of the agent's process table.
        pid = namespaces.clone(namespaces.CLONE_NEWPID | namespaces.CLONE_NEWNS)
        if pid == 0:
            listener.close()
            workload.finish(lambda: _become_agent(orders))
        _obey_until_exit(listener, libc.pidfd_open(pid))
        print(f"isolate: the agent ended with wait status {os.waitpid(pid, 0)[1]}", flush=True)
    except OSError as error:
        workload.complain(str(error))
    # A reboot ends Firecracker. Were PID 1 to exit, the kernel's panic would bury the last words.
    return libc.call("reboot", _RB_AUTOBOOT)


def _obey_until_exit(listener: Any, agent: int) -> None:
    while agent not in select.select([listener, agent], [], [])[0]:
        stream, (peer, _) = listener._accept()
        try:
            if peer == _HOST_CID and os.write(stream, GREETING):
                _obey(*ORDER.unpack(os.read(stream, ORDER.size)))
                os.write(stream, GREETING)
        except (ConnectionError, struct.error):
            continue  # the host has given up on this connection, and tries again
        except OSError as error:
            if error.errno != errno.ENOTCONN:
                raise
        finally:
            os.close(stream)


def _obey(freeze: bool, now: int, entropy: bytes) -> None:
    if not freeze:
        time.clock_settime_ns(time.CLOCK_REALTIME, now)
        _seed(entropy)
    libc.write_setting(f"{_GROUP}/cgroup.freeze", str(int(freeze)))


def _seed(entropy: bytes) -> None:
    with open("/dev/urandom", "wb", buffering=0) as pool:
        fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        fcntl.ioctl(pool, _RNDRESEEDCRNG)


def _become_agent(orders: VmOrders) -> int:
    listener = _listen(PORT)
    libc.write_setting(f"{_GROUP}/cgroup.procs", "0")
    _keep(os.open(f"{_GROUP}/memory.events", os.O_RDONLY), OOM_COUNTER_FD)
    if orders["image_device"]:
        libc.mount(orders["image_device"], IMAGE, "squashfs", _MS_RDONLY)
    if mirror := orders["mirror"]:
        _needing("ext4", lambda: libc.mount(mirror["device"], MIRROR, "ext4", 0, "noinit_itable"))
        storage.create(MIRROR, mirror["entries"], orders["owners"])
        _keep(mounts.clone_tree(MIRROR, writable=True), MIRROR_FD)
    if drive := orders["storage_device"]:
        _needing("ext4", lambda: libc.mount(drive, _DISK, "ext4", 0, "noinit_itable,nobarrier"))
        orders["disk"] = {"kind": "host", "path": "/", "source": _DISK, "writable": True, "device": False}
    mounts.make_read_only("/")
    child.set_up_namespaces(orders, child.open_sources(orders, []), owns_kernel=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    # The agent alone goes first, or with one CPU it could lose the race against code that keeps forking.
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.setpriority(os.PRIO_PROCESS, 0, _FIRST_IN_LINE)
    if orders["id"]:
        _take_id_with_capabilities(confine.SANDBOX_ID)
    print(LISTENING, flush=True)
    return agent.Agent(_Acceptor(listener)).serve()


def _needing(feature: str, step: Callable[[], Any]) -> Any:
    try:
        return step()
    except OSError as error:
        print(f"{LACKS} {feature} ({error})", flush=True)
        os._exit(1)


def _listen(port: int) -> socket.socket:
    listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    listener.bind((socket.VMADDR_CID_ANY, port))
    listener.listen(1)
    return listener


def _make_mount_points(points: dict[str, bool]) -> None:
    for path, is_directory in {**points, MIRROR: True, IMAGE: True, _DISK: True, _CGROUPS: True}.items():
        if not os.path.lexists(path):
            os.makedirs(path if is_directory else os.path.dirname(path), exist_ok=True)
            if not is_directory:
                os.mknod(path, 0o644)


def _make_cgroup(settings: dict[str, str]) -> None:
    """With the limit here, the kernel kills the workload while it still has memory of its own."""
    libc.mount("cgroup2", _CGROUPS, "cgroup2")
    libc.write_setting(f"{_CGROUPS}/cgroup.subtree_control", "+memory +pids")
    os.mkdir(_GROUP)
    for name, value in settings.items():
        libc.write_setting(f"{_GROUP}/{name}", value)


def _keep(fd: int, number: int) -> None:
    os.dup2(fd, number, inheritable=False)
    os.close(fd)


def _take_id_with_capabilities(id: int) -> None:
    """The agent needs them in order to give them up for good."""
    libc.prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
    os.setresgid(id, id, id)
    os.setresuid(id, id, id)
    libc.prctl(_PR_SET_SECUREBITS, 0)


class _Acceptor:
    def __init__(self, listener: socket.socket) -> None:
        self._listener: Any = listener
        self._stream = -1

    def __call__(self) -> tuple[int, int]:
        while True:
            if self._stream >= 0:
                os.close(self._stream)
            self._stream, (peer, _) = self._listener._accept()
            try:
                if peer == _HOST_CID and os.write(self._stream, GREETING):
                    return self._stream, self._stream
            except OSError:
                continue  # the host has given up on this connection
