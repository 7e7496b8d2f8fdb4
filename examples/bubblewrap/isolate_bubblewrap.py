"""A third party's backend, on bubblewrap. Once this package is installed, `Sandbox("bubblewrap")` works."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import attrs

from isolate import BackendUnavailableError, PolicyError, UnsupportedError
from isolate.backends.toolkit import Bind, Difference, Guest, Mask, Plan, Scratch, launch_wrapped, open_source

# bubblewrap binds only from the root that it was started in. So a first one makes the sandbox's one tmpfs,
# over a directory that no mount can come from, and a second one builds the root out of that.
STORAGE = "/sys"
USERLAND = Difference("userland", "The bubblewrap backend has the host's programs, one user and no devices.")
SIZING = Difference("sizing", "On the bubblewrap backend, programs see the host's memory and CPUs.")
# `launch_wrapped` refuses a live mount in /etc in these words.
ETC = Difference("etc", "this backend starts a Python in the root")
NOT_COVERED = {
    "inodes": "Only the kernel's default limits the number of files.",
    "mount_points": "A mount point that is swapped for a link during the start is followed, inside the root.",
}
HIDDEN = ("/proc/cmdline", "/proc/kallsyms", "/proc/keys", "/proc/key-users", "/proc/timer_list")


@dataclass(frozen=True)
class Bubblewrap:
    name = "bubblewrap"

    program: str = "bwrap"

    def adapt(self, plan: Plan) -> Plan:
        """Refuse what cannot be honoured, and declare why. The conformance suite skips just that."""
        policy = plan.policy
        asked = {"image": plan.image, "allow_root": policy.allow_root, "devices": policy.devices}
        for setting, value in asked.items():
            if value:
                raise UnsupportedError(f"{setting}: {USERLAND.text}")
        return attrs.evolve(plan, differences=(USERLAND, SIZING, ETC))

    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        bwrap = shutil.which(self.program)
        if bwrap is None:
            raise BackendUnavailableError(
                f"{self.program} is not on PATH.", "Install the package bubblewrap."
            )
        if os.geteuid() == 0:
            raise BackendUnavailableError("bubblewrap would leave the code root.", "Run as an ordinary user.")
        with ExitStack() as handed_over:
            fds: list[int] = []
            wrapper = [
                *(bwrap, "--die-with-parent", "--unshare-user", "--dev-bind", "/", "/"),
                *storage(plan, fds, handed_over),
                *("--", bwrap, "--die-with-parent", "--unshare-all", "--as-pid-1", "--new-session"),
                *("--uid", "1000", "--gid", "1000", "--hostname", "sandbox"),
                *root(plan, fds, handed_over),
                "--",
            ]
            return launch_wrapped(plan, wrapper, cleanup, pass_fds=fds, not_covered=NOT_COVERED)


def storage(plan: Plan, fds: list[int], cleanup: ExitStack) -> Iterator[str]:
    """The arguments that make the layout's own directories, files and links."""
    yield from ("--size", str(plan.storage_size), "--tmpfs", STORAGE)
    shown_by = hidden_files(plan)
    for entry in plan.layout.entries:
        path, mode = STORAGE + entry.path, f"{entry.mode:04o}"
        if entry.kind == "link":
            yield from ("--symlink", entry.content, path)
        elif entry.kind == "directory":
            yield from ("--perms", mode, "--dir", path)
        else:
            fds.append(os.memfd_create("entry"))
            cleanup.callback(os.close, fds[-1])
            if shown_by.get(entry.path, entry.path) == entry.path:
                os.pwrite(fds[-1], os.fsencode(entry.content), 0)
            yield from ("--perms", mode, "--file", str(fds[-1]), path)


def root(plan: Plan, fds: list[int], cleanup: ExitStack) -> Iterator[str]:
    """The arguments that put the layout's mounts over those."""
    yield from ("--ro-bind", STORAGE, "/", "--dev", "/dev", "--proc", "/proc")
    yield from ("--ro-bind", "/proc/sys", "/proc/sys")
    for path in filter(os.path.exists, HIDDEN):
        yield from ("--ro-bind", os.devnull, path)
    shown_by = hidden_files(plan)
    for mount in plan.layout.mounts:
        check_mount_point(plan, mount.path)
        if isinstance(mount, Bind):
            fds.append(open_source(mount.source, cleanup))
            yield from ("--bind-fd" if mount.writable else "--ro-bind-fd", str(fds[-1]), mount.path)
        else:
            yield from (
                "--bind" if isinstance(mount, Scratch) else "--ro-bind",
                STORAGE + shown_by.get(mount.path, mount.path),
                mount.path,
            )
    yield from ("--remount-ro", "/dev")


def hidden_files(plan: Plan) -> dict[str, str]:
    """Each excluded file shows the same notice. So the first serves for all, or each would take a page."""
    masks = (mount for mount in plan.layout.mounts if isinstance(mount, Mask))
    paths = [mask.path for mask in masks if mask.granted and not mask.is_directory]
    return dict.fromkeys(paths, paths[0]) if paths else {}


def check_mount_point(plan: Plan, path: str) -> None:
    """bubblewrap follows links, and an earlier sandbox may have left one in a directory of the host's."""
    outer = plan.layout.mount_at(os.path.dirname(path))
    if isinstance(outer, Bind) and outer.granted:
        on_host = outer.source + path.removeprefix(outer.path)
        if os.path.realpath(on_host) != on_host:
            raise PolicyError(f"mounts: {on_host} has been replaced by a link.")
