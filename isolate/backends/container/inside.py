"""The container's first process: enters namespaces of its own, builds the root, and becomes the agent.

It reads its orders from stdin, and answers with one line, before the protocol begins.
"""

from __future__ import annotations

import ctypes
import errno
import os

from ...guest import agent, confine
from ...linux import mounts, namespaces
from ...shared import landlock, libc, plain, processes
from ..support.launcher import child, records
from .image_root import ImageRoot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..support.messages import (
        ContainerFault,
        ContainerOrders,
        ContainerReport,
        FaultKind,
        HostMount,
        ProcMount,
    )

_NAMESPACES = namespaces.SANDBOX & ~namespaces.CLONE_NEWUSER & ~namespaces.CLONE_NEWPID
_VMSPLICE = {"x86_64": 278, "aarch64": 75}
_ENVIRONMENT_FIELDS = slice(47, 49)  # of /proc/PID/stat, after the name


class Fault(Exception):
    """The host finds the remedy by the kind."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        self.answer: ContainerFault = {"fault": kind, "message": message}


def main() -> int:
    orders: ContainerOrders = plain.decode(_read(int.from_bytes(_read(4), "big")))
    try:
        _check_engine()
        report = _report()
        _forget_environment()
        _prepare(orders)
    except (Fault, OSError) as error:
        _answer((_as_fault(error) if isinstance(error, OSError) else error).answer)
        return 1
    _answer(report)
    libc.close_all_but(0, 1, 2)
    return agent.main()


def _answer(record: ContainerReport | ContainerFault) -> None:
    os.write(1, plain.encode(record).hex().encode() + b"\n")


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or os._exit(1)
    return data


def _as_fault(error: OSError) -> Fault:
    failure = records.failure_of(error)
    return Fault("mount" if failure["step"] == "reach path" else "other", failure["message"])


def _check_engine() -> None:
    """An engine's own settings can override ours."""
    if os.getpid() != 1:
        raise Fault("other", "it is not the first process of a PID namespace")
    try:
        # No other profile, and no kernel, says that this call does not exist.
        libc.call("syscall", _VMSPLICE[os.uname().machine], -1, None, 0, 0)
    except OSError as error:
        if error.errno == errno.ENOSYS:
            return
    raise Fault("other", "the engine did not apply the seccomp profile")


def _report() -> ContainerReport:
    """The cgroup may be of v2 or v1."""

    def number(*names: str) -> int:
        words = b" ".join(processes.read(f"/sys/fs/cgroup/{name}") for name in names).split()
        return int(words[0]) if words and words[0].isdigit() else 0

    memory = number("memory.max", "memory/memory.limit_in_bytes")
    is_swap_shut = processes.read("/sys/fs/cgroup/memory.swap.max").strip() == b"0"
    return {
        "landlock": landlock.abi(),
        "memory": memory,
        "swap_is_held": is_swap_shut or 0 < number("memory/memory.memsw.limit_in_bytes") <= memory,
        "cpu_quota": number("cpu.max", "cpu/cpu.cfs_quota_us"),
    }


def _forget_environment() -> None:
    """The engine may have added variables, such as its proxy's, and every fork would show them in /proc."""
    start, end = map(int, processes.read("/proc/self/stat").rpartition(b")")[2].split()[_ENVIRONMENT_FIELDS])
    os.environ.clear()
    ctypes.memset(start, 0, end - start)


def _prepare(orders: ContainerOrders) -> None:
    for side, first in enumerate(orders["subordinate"] or ()):
        name = ("uid_map", "gid_map")[side]
        extents = [line.split()[:2] for line in processes.read(f"/proc/self/{name}").splitlines()]
        if [b"1", b"%d" % first] not in extents:
            raise Fault("other ids", name)
    try:
        confine.enter_user_namespace(all_ids=orders["all_ids"], swapped=orders["swapped"])
    except OSError as error:
        raise Fault(
            "ids" if orders["all_ids"] and error.errno == errno.EINVAL else "other", str(error)
        ) from None
    libc.call("unshare", _NAMESPACES | namespaces.CLONE_NEWCGROUP)
    libc.mount("", "/", flags=mounts.MS_REC | mounts.MS_PRIVATE)
    image_root = ImageRoot(orders) if orders["image"] else None
    orders["mounts"] += _proc(orders["proc"])
    trees = {index: _open(step) for index, step in child.sources(orders).items()}
    if orders["all_ids"]:
        os.setgroups([])
    child.set_up_namespaces(orders, trees)
    if image_root:
        image_root.finish()
    libc.prctl(libc.PR_SET_DUMPABLE, 1)  # for the host's read-back. The agent clears it before any code


def _proc(proc: ProcMount) -> list[HostMount]:
    """The kernel gives no fresh /proc where parts of one are covered, so the engine's is kept."""
    hidden = {f"/proc/{name}": os.devnull for name in proc["hidden"]}
    read_only = {f"/proc/{name}": f"/proc/{name}" for name in proc["read_only"]}
    return [
        {"kind": "host", "path": path, "source": source, "writable": path == "/proc", "device": True}
        for path, source in {"/proc": "/proc", **hidden, **read_only}.items()
        if os.path.exists(path)
    ]


def _open(step: HostMount) -> int:
    """The engine finds a source by its name, following links. It has to be the file that the host saw."""
    tree = mounts.clone_tree(step["source"], writable=step["writable"], device=step["device"])
    status = os.fstat(tree)
    if step.get("identity") not in (None, f"{status.st_dev}:{status.st_ino}"):
        raise Fault("source", f"the source of {step['path']}")
    return tree
