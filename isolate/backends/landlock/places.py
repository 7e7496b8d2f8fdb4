"""A plan moved onto the host's own paths, and the Landlock grants that go with it."""

from __future__ import annotations

import glob
import os
import stat
import sys
import tempfile
from collections.abc import Iterator

import attrs

from ...errors import UnsupportedError
from ...host import leftovers
from ...linux.idmap import is_privileged
from ...linux.mounts import is_in_memory
from ...plan import Difference, Plan
from ...plan.devices import HARMLESS
from ...plan.etc import without_copy
from ...plan.grants import Grant
from ...plan.host import host_userland
from ...plan.layout import AnyMount, Bind, Entry, Layout, Mask, Scratch, ancestors, is_within
from ...plan.sizing import sizing_files
from ...plan.skeleton import HOME, PRIVATE, skeleton
from ...policy import Policy
from ...shared import messages
from .differences import DEBUGGERS, HOLES, LOOPBACK, PATHS, ROOTS_FILES, USERLAND, differences

WORKSPACE = Policy().workdir

# Elsewhere these are absent. Here they exist, and programs complain or stop if they cannot be read.
_SETTINGS = (
    "/etc/localtime",
    "/etc/python3*/sitecustomize.py",
    "/etc/crypto-policies",
    "/etc/terminfo",
    "/sys/devices/system/cpu",
)


@attrs.frozen
class Places:
    """One sandbox's directories. It has no right to `top` itself."""

    top: str

    @classmethod
    def of(cls, plan: Plan) -> Places:
        return cls(plan.own_root)

    @property
    def own(self) -> tuple[str, str, str, str]:
        """Where it may write: the workspace, the home directory, TMPDIR, and installed packages."""
        return f"{self.top}{WORKSPACE}", f"{self.top}/home", f"{self.top}/tmp", f"{self.top}/packages"

    @property
    def programs(self) -> str:
        return f"{self.top}/bin"

    @property
    def shared_memory(self) -> str:
        return f"{self.top}/shm"


def relocated(plan: Plan) -> Plan:
    """Raise `UnsupportedError` for what takes a namespace."""
    policy = plan.policy
    for field, given in (
        ("as_built", policy.as_built),
        ("image", plan.image),
        ("allow_root", policy.allow_root),
        ("devices", policy.devices),
    ):
        if given:
            raise _refusal(field, USERLAND)
    if policy.syscalls == "debug":
        raise _refusal("syscalls", DEBUGGERS)
    if policy.network.allow:
        raise _refusal("secrets and network" if policy.secrets else "network", LOOPBACK)
    places = Places(f"{_parent(plan)}/isolate-{plan.id}")
    workspace, home, tmp, packages = places.own
    grants = tuple(_relocate(grant, plan, places) for grant in plan.grants)
    mounts = [grant.mount for grant in grants]
    workdir = policy.workdir
    if is_within(workdir, WORKSPACE):
        workdir = places.top + workdir
    elif not any(is_within(workdir, mount.target) for mount in mounts):
        raise _refusal(f"workdir: {workdir} is not in a mount", PATHS)
    parts: list[Entry | AnyMount] = [Scratch(path) for path in places.own]
    parts += [part for grant in grants for part in grant.parts()]
    if is_within(workdir, workspace) and not any(is_within(workdir, mount.target) for mount in mounts):
        parts.append(Scratch(workdir))
    parts += (Entry(f"{places.programs}/{name}", "link", sys.executable) for name in ("python", "python3"))
    parts.append(Entry(places.shared_memory))
    parts += _driver_links(plan, places)
    # These lead to what is beneath HOME and PRIVATE elsewhere, under the same names as here.
    moved = {
        name: plan.environment[name].replace(f"{HOME}/", f"{home}/").replace(f"{PRIVATE}/", f"{places.top}/")
        for name in ("PATH", "PYTHONPATH", "GEM_HOME", *["LD_LIBRARY_PATH"] * bool(plan.gpus))
    }
    return attrs.evolve(
        plan,
        policy=attrs.evolve(policy, workdir=workdir, mounts=mounts),
        layout=Layout.of(parts),
        grants=grants,
        environment={**plan.environment, "HOME": home, "TMPDIR": tmp, **policy.env, **moved},
        home=home,
        tmp=tmp,
        own_root=places.top,
        package_directory=packages,
        differences=differences(is_root=is_privileged()),
    )


def _driver_links(plan: Plan, places: Places) -> Iterator[Entry]:
    for name, source in plan.gpus.files.items() if plan.gpus else ():
        if is_privileged() and closed_to_others(source):
            raise _refusal(f"gpus: {source} cannot be granted", ROOTS_FILES)
        yield Entry(f"{places.top}/gpu/{name}", "link", source)


def _gpu_grants(plan: Plan) -> dict[str, str]:
    if not plan.gpus:
        return {}
    nodes = [node.source for node in plan.gpus.nodes]
    # The driver's root may have nodes of its own, while CUDA opens those in /dev.
    nodes += (
        node.path
        for node in plan.gpus.nodes
        if os.path.exists(node.path) and os.lstat(node.path).st_rdev == os.stat(node.source).st_rdev
    )
    return dict.fromkeys(plan.gpus.files.values(), "read") | dict.fromkeys(nodes, "use")


def _parent(plan: Plan) -> str:
    if plan.policy.storage == "memory":
        raise UnsupportedError("storage: the landlock backend keeps files in TMPDIR. Leave the setting out.")
    for directory in map(os.path.realpath, (tempfile.gettempdir(), "/var/tmp")):
        if not plan.on_disk or (os.access(directory, os.W_OK) and not is_in_memory(directory)):
            return directory
    if plan.policy.storage is None:
        return os.path.realpath(tempfile.gettempdir())  # where the whole of limits.disk holds all the same
    raise UnsupportedError("storage: TMPDIR is in memory. Set it to a directory on a disk.")


def _refusal(what: str, difference: Difference) -> UnsupportedError:
    return UnsupportedError(f"{what}{'.' if ':' in what else ':'} {difference.text}")


def _relocate(grant: Grant, plan: Plan, places: Places) -> Grant:
    mount, source = grant.mount, str(grant.mount.source)
    if mount.mode == "copy":
        if not is_within(mount.target, WORKSPACE):
            raise _refusal(f"mounts: a copy of {source} cannot go at {mount.target}", PATHS)
        if grant.protected:
            raise _refusal(f"mounts: {mount.target}/{grant.protected[0]} would be writable", HOLES)
        return attrs.evolve(grant, mount=attrs.evolve(mount, target=places.top + mount.target))
    if source not in (mount.target, os.path.realpath(mount.target)) or is_within(mount.target, WORKSPACE):
        raise _refusal(f"mounts: {source} cannot appear at {mount.target}", PATHS)
    if is_within(places.top, source):
        raise UnsupportedError(
            f"mounts: {source} holds the private directories of every landlock sandbox. Mount a directory "
            "beneath it, or set TMPDIR to another place."
        )
    # No socket in a mount can be reached, so none needs hiding unless it could be moved out.
    hidden = [path for path in grant.hidden if mount.mode == "rw" or not (mount.source / path).is_socket()]
    for path in (*hidden, *grant.protected):
        raise _refusal(f"mounts: {source}/{path} would be open like the rest of {source}", HOLES)
    for other in plan.policy.mounts:
        if mount.mode == "ro" and other.mode == "rw" and is_within(source, str(other.source)):
            raise _refusal(f"mounts: {source} would be writable like the rest of {other.source}", HOLES)
    if is_privileged() and (mount.mode == "rw" or closed_to_others(source)):
        raise _refusal(f"mounts: {source} cannot be granted in mode {mount.mode!r}", ROOTS_FILES)
    return attrs.evolve(grant, hidden=())


def closed_to_others(path: str) -> str | None:
    """The outermost step on the way to `path` that stops a user who owns none of them."""
    for step in (*reversed(list(ancestors(path))), path):
        mode = os.stat(step).st_mode
        needed = (stat.S_IXOTH if stat.S_ISDIR(mode) else 0) | (stat.S_IROTH if step == path else 0)
        if ~mode & needed:
            return step
    return None


def entries(plan: Plan) -> list[messages.Entry]:
    """What the supervisor has to make, relative to the top."""
    top = Places.of(plan).top
    inside = (entry for entry in plan.layout.entries if entry.path.startswith(f"{top}/"))
    mark = Entry(f"{top}/{leftovers.MARK}", "link", leftovers.stamp() or "unknown")
    return [attrs.evolve(entry, path=entry.path[len(top) :]).to_plain() for entry in (mark, *inside)]


def grants(plan: Plan) -> dict[str, str]:
    """Each path that the sandbox may reach, with no link in it, and how."""
    places, userland = Places.of(plan), host_userland()
    masks = [part.path for part in userland.parts if isinstance(part, Mask)]
    system = [
        part.source
        for part in (*userland.parts, *(() if plan.etc else without_copy()))
        if isinstance(part, Bind)
    ]
    system += (os.path.realpath(path) for pattern in _SETTINGS for path in glob.glob(pattern))
    readable = [part for path in filter(os.path.exists, system) for part in _without(path, masks)]
    live = {
        str(mount.source): "write" if mount.mode == "rw" else "read"
        for mount in sorted(plan.policy.mounts, key=lambda mount: mount.mode == "rw")
        if mount.mode != "copy"
    }
    return {
        **dict.fromkeys([*readable, places.programs], "read"),
        **dict.fromkeys(filter(os.path.exists, HARMLESS), "use"),
        **_gpu_grants(plan),
        **live,
        **dict.fromkeys(places.own, "write"),
    }


def _without(path: str, masks: list[str]) -> Iterator[str]:
    """A grant covers all that lies beneath it, so a directory with a mask in it is granted piece by piece."""
    if not any(is_within(mask, path) for mask in masks):
        yield path
    elif path not in masks:
        with os.scandir(path) as found:
            for child in [entry.path for entry in found if not entry.is_symlink()]:
                yield from _without(child, masks)


def made_up_files(plan: Plan, uid: int, gid: int) -> dict[str, str]:
    """What other backends make up, with the ids and the home directory that the sandbox has here."""
    parts = (*skeleton(False), *host_userland().parts)
    files = {part.path: part.content for part in parts if isinstance(part, Entry) and part.kind == "file"}
    account = f"sandbox:x:{uid}:{gid}:sandbox:{Places.of(plan).own[1]}:/bin/bash\n"
    for path, first in (("/etc/passwd", account), ("/etc/group", f"sandbox:x:{gid}:\n")):
        others = (line for line in files[path].splitlines(True) if not line.startswith("sandbox:"))
        files[path] = first + "".join(others)
    files |= sizing_files(plan.policy.limits)
    files |= plan.gpus.facts if plan.gpus else {}
    mounted = [mount.target for mount in plan.policy.mounts]
    return {path: text for path, text in files.items() if not any(is_within(path, top) for top in mounted)}
