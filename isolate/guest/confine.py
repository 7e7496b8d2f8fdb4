"""The layers that the agent puts on itself before it runs any code. Its children inherit them."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import struct

from ..shared import landlock, libc, swapped_ids
from . import debugging, label, oom_score, other_ids, own_terminal, rename_filter, storage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..shared.messages import ConfinementReport, StartRequest

SANDBOX_ID = 1000
# The first id past the compartment's own. Not even its root has power over that id's files.
_UNMAPPED_ID = swapped_ids.IDS

_CAPABILITY_VERSION_3 = 0x20080522
_SECCOMP_MODE_FILTER = 2
_PR_CAPBSET_READ = 23
_BPF_INSTRUCTION_SIZE = 8


def apply(setup: StartRequest) -> None:
    """Mounts and id maps need capabilities, and Landlock forbids mounts, hence this order."""
    allow_root, built = setup["allow_root"], setup.get("as_built")
    if setup.get("proc_options"):
        libc.mount("proc", "/proc", "proc", 0, setup["proc_options"])
    oom_score.open_agents()
    for path, value in setup.get("own_kernel_settings", {}).items():
        if os.path.exists(path):
            libc.write_setting(path, value)
    new_root = storage.mount_scratch(**setup["storage"]) if setup.get("storage") else None
    for path, source in setup.get("covers", {}).items():
        if os.path.exists(path):
            libc.mount(source, (new_root or "") + path, flags=libc.MS_BIND)
    if setup.get("mend_tty"):
        own_terminal.replace_if_broken()
    for path in filter(os.path.exists, setup.get("disown", ())):
        os.chown(path, _UNMAPPED_ID, _UNMAPPED_ID)
    if setup.get("swap_ids"):
        user = (built["user"]["uid"], built["user"]["gid"]) if built else (SANDBOX_ID, SANDBOX_ID)
        enter_user_namespace(all_ids=allow_root, swapped=user)
    if new_root:
        os.chroot(new_root)  # only now, since it would rule out a new user namespace
        os.chdir("/")
    # Without no_new_privs, Landlock and seccomp take CAP_SYS_ADMIN. So for set-id programs this comes last.
    if not built:
        label.enter(**setup["label"])
        keep_only_capabilities(setup["capabilities"])
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    # The workload has our uid. This keeps it out of our memory and descriptors.
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    ahead = debugging.set_core_limit(debug=setup["debug"], is_piped=setup["pipes_cores"])
    if rules := setup.get("landlock"):
        landlock.restrict(**rules)
    has_one_id = not (allow_root or setup.get("supervised"))  # under a supervisor, the ids are the host's
    install_filter(ahead + (other_ids.for_this_process() if has_one_id else b"") + setup["seccomp"])
    if built:
        if built["assists_renames"]:
            rename_filter.install()
        keep_only_capabilities(setup["capabilities"], for_set_id=True)
        label.enter(**setup["label"])
    if setup["debug"]:
        debugging.try_tracing()


def report(setup: StartRequest) -> ConfinementReport:
    """What this kernel says of us after `apply`, for a host that cannot see into it."""
    sets = ctypes.create_string_buffer(24)
    libc.call("capget", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), ctypes.addressof(sets))
    words = struct.unpack("6I", sets.raw)
    disk = os.statvfs(setup["measured"]) if setup["measured"] else None
    told: ConfinementReport = {
        "capabilities": words[0] | words[1] | words[2] | (words[3] | words[4] | words[5]) << 32,
        "no_new_privs": libc.prctl(libc.PR_GET_NO_NEW_PRIVS),
        "seccomp": libc.prctl(libc.PR_GET_SECCOMP),
        "landlock": landlock.applied,
        "label_refusal": label.refusal,
        "processes": resource.getrlimit(resource.RLIMIT_NPROC)[1],
        "disk": disk.f_blocks * disk.f_frsize if disk else 0,
        "core_limit": resource.getrlimit(resource.RLIMIT_CORE)[1],
    }
    if not told["no_new_privs"]:
        told["capabilities"] |= _bounding_set()
    if debugging.trial:
        told["debugging"] = debugging.trial
    return told


def _bounding_set() -> int:
    """What a set-id program would get."""
    found = 0
    for bit in range(64):
        try:
            found |= libc.prctl(_PR_CAPBSET_READ, bit) << bit
        except OSError:  # past the last
            break
    return found


def install_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // _BPF_INSTRUCTION_SIZE, ctypes.addressof(instructions))
    libc.prctl(libc.PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header)


def keep_only_capabilities(kept: int, *, for_set_id: bool = False) -> None:
    """A set-id program gets all of the bounding set, so `for_set_id` insists that it be cut down too."""
    for bit in range(64):
        try:
            if not kept >> bit & 1:
                libc.prctl(libc.PR_CAPBSET_DROP, bit)
        except OSError as error:
            # EINVAL: past the last capability. EPERM: a runtime has already taken the right to drop
            # them, and no_new_privs keeps what is left of the bounding set out of reach.
            if error.errno != errno.EINVAL and (for_set_id or error.errno != errno.EPERM):
                raise
            break
    header = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    libc.call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0), doing="drop capabilities")


def enter_user_namespace(*, all_ids: bool, swapped: tuple[int, int]) -> None:
    """Where a runtime shows the caller's files as root's, enter a namespace that calls that id `sandbox`.

    It has our present id alone. With `all_ids` it has all, and root's trade with those in `swapped`.
    """
    if not all_ids:
        uid, gid = os.geteuid(), os.getegid()
        libc.call("unshare", libc.CLONE_NEWUSER)
        if os.path.exists("/proc/self/setgroups"):
            libc.write_setting("/proc/self/setgroups", "deny")
        _write_maps("self", f"{SANDBOX_ID} {uid} 1\n", f"{SANDBOX_ID} {gid} 1\n")
        return
    # A map of several ids can only be written from the namespace outside.
    agent = os.getpid()
    unshared, announce = os.pipe()
    helper = os.fork()
    if helper == 0:
        try:
            os.read(unshared, 1)
            users, groups = (
                "".join(f"{a} {b} {n}\n" for a, b, n in swapped_ids.extents(id)) for id in swapped
            )
            _write_maps(str(agent), users, groups)
        finally:
            os._exit(0)
    libc.call("unshare", libc.CLONE_NEWUSER)
    os.write(announce, b".")
    os.waitpid(helper, 0)
    os.close(unshared)
    os.close(announce)
    os.setresgid(0, 0, 0)  # fails if the helper did
    os.setresuid(0, 0, 0)


def _write_maps(process: str, users: str, groups: str) -> None:
    libc.write_setting(f"/proc/{process}/uid_map", users)
    libc.write_setting(f"/proc/{process}/gid_map", groups)
