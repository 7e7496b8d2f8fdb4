"""All that sets this backend apart from the others: what it cannot offer, and what it cannot keep out."""

from __future__ import annotations

from ...plan import Difference

# The Landlock ABIs from which the kernel keeps these inside by itself.
SCOPES_SIGNALS, SCOPES_SOCKETS = 6, 9

PATHS = Difference(
    "paths",
    "On the landlock backend, a mount keeps its own path and the workdir is a private directory of the host. "
    "A 'copy' goes in the workdir: give it the target /workspace, or one beneath that.",
)
HOLES = Difference(
    "holes",
    "On the landlock backend, no part of a mount can be hidden or protected. Mount the parts that are "
    "wanted, or use mode='copy' with `exclude`.",
)
ROOTS_FILES = Difference(
    "root_files",
    "On the landlock backend, a root caller's code runs under an unprivileged id, which can read only what "
    "everyone can, and cannot write root's files. Use mode='copy', or run as an ordinary user.",
)
USERLAND = Difference(
    "userland",
    "The landlock backend has the host's programs, one user, and no devices to pass in. Use a deeper one.",
)
TMP = Difference(
    "tmp",
    "On the landlock backend, /tmp, /var/tmp and the rest of the host are shut. Write in the workdir, the "
    "home directory or $TMPDIR, and grant other paths with `mounts`.",
)
LOOPBACK = Difference(
    "loopback",
    "On the landlock backend there is no network, not even loopback. Processes can meet at a Unix stream "
    "socket in $TMPDIR, and `install()` adds Python packages. For more, use a deeper backend.",
)
IPC = Difference(
    "ipc",
    "On the landlock backend there is no System V IPC, POSIX message queue, inotify or extended attribute.",
    signs=tuple(
        f"{call}...{error}"
        for call in ("xattr", "fattr", "inotify", "watch", "ipc", "shmget", "semget", "msgget", "mq_")
        for error in ("not implemented", "not supported")
    ),
)
DEBUGGERS = Difference(
    "debuggers",
    "The landlock backend shares the host's processes, so it allows no debugger or tracer. Use a deeper one, "
    "with syscalls='debug'.",
)
IDENTITY = Difference("identity", "On the landlock backend, the host's name and numeric ids show.")
QUOTAS = Difference(
    "quotas",
    "On the landlock backend, no file can be larger than limits.disk, and a sandbox is destroyed when it is "
    "seen past limits.disk or limits.processes.",
    signs=("File too large", "File size limit exceeded"),
)


def differences(*, is_root: bool) -> tuple[Difference, ...]:
    return (PATHS, HOLES, USERLAND, TMP, LOOPBACK, IPC, DEBUGGERS, IDENTITY, QUOTAS, *[ROOTS_FILES] * is_root)


def not_covered(abi: int, *, reaches_host: bool, counts_processes: bool) -> dict[str, str]:
    """What stays open to the code inside, on a kernel with this Landlock ABI."""
    signals = "" if abi >= SCOPES_SIGNALS else ", or get a signal"
    holes = {
        "host_paths": "The code can tell whether a host path exists, and its size, mode, times and link.",
        "host_processes": "The numbers, owners and priorities of host processes show, and the host's load.",
        "locks": "A file that can be read can also be locked, which may hold up a host program.",
        "abstract_names": "The code can take an abstract socket name, and hear whoever connects to it.",
        "reused_pids": "A host process that gets a dying sandbox process's number at the very moment of a "
        f"call can have its limits or priority changed{signals}.",
        "disk": "A watchdog polls, so it lets a short burst pass. It misses a deleted file that is only "
        "mapped, or whose holder hides from /proc.",
        "supervisor": "If something outside kills both the supervisor and its deputy, files and processes "
        "may stay.",
    }
    if counts_processes:
        holes["processes"] = "A watchdog polls, so it lets a short burst pass."
    if abi < SCOPES_SOCKETS and reaches_host:
        holes["mounted_sockets"] = 'A host socket that appears in an "rw" mount can be moved out and reached.'
    return holes
