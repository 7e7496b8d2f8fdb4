"""A policy worked out in full: what a backend has to build, and what the agent has to apply."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import attrs

from ..errors import PolicyError, UnsupportedError
from ..host.etc_copy import EtcCopy
from ..policy import Network, Policy
from ..policy.network import rules_of
from ..shared import messages
from ..shared.constants import PACKAGE_DIRECTORY
from ..shared.frames import MAX_REQUEST
from . import as_built, etc, plain_tcp, proxy_settings
from .grants import Grant, check_placement, grants_of, pins
from .host import INDEXES, Userland, host_userland
from .image import UNSEEN, check_reachable, image_userland
from .layout import AnyMount, Bind, Entry, Layout, Mask, Owner, Scratch, ancestors, is_within
from .sizing import with_java_options
from .skeleton import HOME, SANDBOX_ID, skeleton
from .storage import is_on_disk, room_in_memory

if TYPE_CHECKING:
    from ..linux.idmap import IdMap
    from .gpus import Gpus
    from .service import ServiceSetup

_FIXED_ENVIRONMENT = {
    "HOME": HOME,
    "USER": "sandbox",
    "LOGNAME": "sandbox",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",
    # With this, `ss` lists sockets from /proc, and does not first fail to open a sock_diag socket.
    "PROC_ROOT": "/proc",
}
# These are read only as a Python starts, so a fork of a running one would ignore them.
_STARTUP_VARIABLES = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "GLIBC_")


@attrs.frozen
class Difference:
    """A way in which a backend's guest differs from the usual. `signs` are how failing code tells of it."""

    name: str
    text: str
    signs: tuple[str, ...] = ()


@attrs.frozen
class Plan:
    """Frozen before anything starts.

    Attributes:
        python: The caller's interpreter, as the guest sees it. None with an image.
        image: The caller's reference to an image. The layout then has no programs of its own.
        image_root: The image's tree on the host, once the plan is `unpacked`.
        image_can_change: Whether that tree is a directory of the caller's, rather than the cache's.
        image_id: Its digest, if it is the cache's.
        built: With `as_built`, the image's own user and directory, once the plan is `unpacked`.
        tmp: The guest's directory for temporary files.
        own_root: The host directory beneath which its writable places lie, if it has no root of its own.
        etc: The copy of the host's public settings that the layout shows, if it shows one.
        redirect: How plain TCP gets to the proxy. A template has it too, since only a start can set it up.
        gpus: The GPUs that the policy names. The layout has their driver's files. A backend adds the rest.
        service: What it has as a service of a Compose stack.
    """

    id: str
    policy: Policy
    layout: Layout
    grants: tuple[Grant, ...]
    environment: Mapping[str, str]
    python: str | None
    image: str | None = None
    image_root: str | None = None
    preload: tuple[str, ...] = ()
    image_can_change: bool = False
    image_id: str | None = None
    home: str = HOME
    tmp: str = "/tmp"
    own_root: str = ""
    package_directory: str = PACKAGE_DIRECTORY
    differences: tuple[Difference, ...] = ()
    etc: EtcCopy | None = None
    redirect: messages.RedirectSettings | None = None
    built: as_built.Built | None = None
    gpus: Gpus | None = None
    service: ServiceSetup | None = None

    @classmethod
    def of(
        cls,
        id: str,
        policy: Policy,
        image: str | None = None,
        preload: tuple[str, ...] = (),
        *,
        search: bool = True,
        service: ServiceSetup | None = None,
    ) -> Plan:
        """Without `search`, no mount's tree is walked. Such a plan hides too little to be launched."""
        if policy.as_built and image is None:
            raise PolicyError(
                "as_built: there is no image to run as it was built. Give `image`, or leave it out."
            )
        grants = grants_of(policy.mounts, search=search)
        userland = host_userland() if image is None else UNSEEN
        # SELinux lets the sandbox read nothing that is labelled as part of a home directory.
        copies_etc = image is None and not policy.selinux
        plan = cls._over(userland, id, policy, grants, image, service, copies_etc=copies_etc)
        if plan.has_proxy:
            plan.check_sockets("network")
        return attrs.evolve(plan, preload=preload) if preload else plan

    def unpacked(self, cleanup: ExitStack) -> Plan:
        """The plan for a backend that mounts the image itself. This may pull; `cleanup` holds the tree."""
        if self.image is None:
            return self
        from ..images import resolve

        image = (as_built.resolve_with_originals if self.policy.as_built else resolve)(self.image, cleanup)
        user = self.service.user if self.service else ""
        built = as_built.Built.of(image, user) if self.policy.as_built else None
        policy = built.applied_to(self.policy) if built else self.policy
        root, workdir = os.fspath(image.root), policy.workdir
        check_reachable("workdir", root, workdir)
        for mount in self.policy.mounts:
            check_reachable("mounts.target", root, mount.target)
        userland = built.userland(image) if built else image_userland(image)
        plan = self._over(userland, self.id, policy, self.grants, self.image, self.service)
        layout = plan.layout
        is_own = all(mount.target != workdir for mount in self.policy.mounts)
        if is_own and Scratch(workdir) in layout.mounts and os.path.isdir(root + workdir):
            layout = Layout.of([*layout.entries, *layout.mounts, Scratch(workdir, layered=True)])
        return attrs.evolve(
            plan,
            layout=layout,
            image_root=root,
            image_can_change=not image.cached,
            image_id=image.digest if image.cached else None,
            preload=self.preload,
            built=built,
            home=built.home if built else HOME,
            differences=self.differences,
        )

    @classmethod
    def _over(
        cls,
        userland: Userland,
        id: str,
        policy: Policy,
        grants: tuple[Grant, ...],
        image: str | None,
        service: ServiceSetup | None = None,
        *,
        copies_etc: bool = False,
    ) -> Plan:
        copy = etc.current_copy() if copies_etc else None
        connects = policy.network.allow or (service and service.peers)
        redirect = plain_tcp.redirect(rules_of(policy.network)) if connects else None
        if service:
            userland = attrs.evolve(userland, parts=(*service.parts(), *userland.parts))
        gpus = None
        if policy.gpus:
            from .gpus import Gpus

            gpus = Gpus.of(policy.gpus)
            userland = attrs.evolve(userland, parts=(*userland.parts, *gpus.driver_parts()))
        if image or grants or gpus or policy.network.allow:
            layout = _layout(userland, policy, grants, image, copy, resolves=bool(redirect))
        else:
            layout = _plain_layout(copy, policy.workdir, policy.allow_root)
        environment = _environment(policy, userland.environment, service.local_names if service else ())
        python = userland.python
        return cls(
            id,
            policy,
            layout,
            grants,
            environment,
            python,
            image,
            etc=copy,
            redirect=redirect,
            gpus=gpus,
            service=service,
        )

    def without_copy_of_etc(self) -> Plan:
        """For a backend whose runtime cannot read the caller's cache."""
        if self.etc is None:
            return self
        plan = self._over(host_userland(), self.id, self.policy, self.grants, None)
        return attrs.evolve(self, layout=plan.layout, etc=None)

    def as_template(self, id: str) -> Plan:
        """The same wall and files, with no secret and no way out. A copy gets those as it starts."""
        limits = attrs.evolve(self.policy.limits, lifetime=None)
        policy = attrs.evolve(self.policy, network=Network(), secrets=(), limits=limits)
        environment = _environment(policy, host_userland().environment)
        return attrs.evolve(self, id=id, policy=policy, environment=environment)

    def with_image_environment(self, variables: Mapping[str, str]) -> Plan:
        """For an image that is not unpacked here, once its engine has told its `ENV`."""
        return attrs.evolve(self, environment=_environment(self.policy, {**UNSEEN.environment, **variables}))

    def check_sockets(self, setting: str) -> None:
        if self.policy.syscalls == "strict":
            raise UnsupportedError(f"{setting}: syscalls='strict' forbids network sockets. Use the default.")

    @property
    def has_proxy(self) -> bool:
        """Whether it may connect to anything but itself."""
        return bool(self.policy.network.allow or (self.service and self.service.peers))

    @property
    def pythons(self) -> list[str]:
        """The programs to try, for the guest's Python."""
        return [self.python] if self.python else ["python3", "python"]

    @property
    def on_disk(self) -> bool:
        return is_on_disk(self.policy)

    @property
    def storage_size(self) -> int:
        return self.policy.limits.disk if self.on_disk else room_in_memory(self.policy.limits)

    @property
    def request_size(self) -> int:
        """For one call. The agent holds a few copies of it, and its own death would end the sandbox."""
        memory = self.policy.limits.memory
        return MAX_REQUEST if memory is None else min(MAX_REQUEST, max(memory // 8, 1 << 20))

    @property
    def needs_new_python(self) -> bool:
        """Whether code runs in a Python of its own, rather than in a fork of the agent."""
        if self.policy.syscalls == "debug":
            return True  # a debugger opens the program's file, which a fork has from outside the wall
        if self.gpus:
            return True  # only a new loader looks for the driver, and CUDA does not survive a fork
        return self.image is not None or any(name.startswith(_STARTUP_VARIABLES) for name in self.policy.env)

    @property
    def shared_preload(self) -> tuple[str, ...]:
        """What may be imported once for many sandboxes. A module reads its variables as it is imported."""
        return () if self.needs_new_python or self.policy.env else self.preload

    @property
    def user(self) -> tuple[int, int]:
        """The uid and gid that code runs as by default. On the host they stand for the caller's."""
        return (self.built.uid, self.built.gid) if self.built else (SANDBOX_ID, SANDBOX_ID)

    @property
    def owners(self) -> dict[str, tuple[int, int]]:
        """The ids for the layout's entries, where the sandbox has more than one user."""
        return {"root": (0, 0), "sandbox": self.user}

    def image_at(self, path: str) -> tuple[Bind | None, IdMap | None]:
        """For a backend that mounts the host's tree. With `as_built` it has these ids, and may be new."""
        if self.built:
            tree, ids = self.built.owned_tree()
            return Bind(path, tree), ids
        return Bind(path, self.image_root, as_sandbox=True) if self.image_root else None, None

    def built_setup(self, *, moves_directories: bool = False) -> messages.BackendSetup:
        """From a backend that shows the image's owners. Linux's overlay does not move its directories."""
        if not (built := self.built):
            return {}
        user: messages.Account = {"uid": built.uid, "gid": built.gid, "groups": list(built.groups)}
        return {"as_built": {"user": user, "assists_renames": not moves_directories}}

    @property
    def has_writable_root(self) -> bool:
        """Whether all of the image can be changed, through a private layer."""
        return self.image is not None and self.policy.allow_root

    def starts_empty(self, scratch: Scratch) -> bool:
        """False where a copy, or an image's own files, may be."""
        unseen = self.image is not None and self.image_root is None
        return not (unseen or scratch.layered or any(m.target == scratch.path for m in self.policy.mounts))

    @property
    def reaches_host(self) -> bool:
        return any(mount.mode == "rw" for mount in self.policy.mounts)

    @property
    def granted_binds(self) -> list[Bind]:
        return [mount for mount in self.layout.mounts if isinstance(mount, Bind) and mount.granted]

    def mirror_entries(self) -> list[messages.Entry]:
        """For a backend that copies those: its store's first files, which are the mount points in them."""
        tops = {bind.path for bind in self.granted_binds}
        points = [m for m in self.layout.mounts if m.path in tops or not tops.isdisjoint(ancestors(m.path))]
        layout = Layout.of(Mask(mount.path, mount.is_directory) for mount in points)
        return [attrs.evolve(entry, owner="sandbox").to_plain() for entry in layout.entries]

    def mounts_beneath(self, directory: str) -> list[str]:
        """The mount points strictly beneath a guest directory, relative to it."""
        inner = (mount.path for mount in self.layout.mounts if is_within(mount.path, directory))
        return [path[len(directory) :].lstrip("/") for path in inner if path != directory]

    def not_copied(self, grant: Grant) -> set[str]:
        return {*grant.hidden, *self.mounts_beneath(grant.mount.target)}

    def landlock_setup(self, abi: int) -> messages.BackendSetup:
        """For the agent to restrict itself with, on a kernel that has this ABI. Zero is none."""
        return {"landlock": {"grants": self.landlock_grants(), "version": abi} if abi else None}

    def landlock_grants(self) -> dict[str, str]:
        writable = [
            mount.path
            for mount in self.layout.mounts
            if isinstance(mount, Scratch) or (isinstance(mount, Bind) and mount.writable)
        ]
        if self.has_writable_root:
            return {"/": "write", "/dev": "use"}
        return {"/": "read", "/dev": "use", "/proc": "use"} | dict.fromkeys(writable, "write")


@functools.lru_cache(maxsize=4)
def _plain_layout(copy: EtcCopy | None, workdir: str, allow_root: bool) -> Layout:
    """With no image, mount or network, each start would work out the same one."""
    return _layout(host_userland(), Policy(workdir=workdir, allow_root=allow_root), (), None, copy)


def _layout(
    userland: Userland,
    policy: Policy,
    grants: tuple[Grant, ...],
    image: str | None,
    copy: EtcCopy | None,
    *,
    resolves: bool = False,
) -> Layout:
    own = as_built.own_parts() if policy.as_built else skeleton(policy.allow_root and image is None)
    system: list[Entry | AnyMount] = [*userland.parts, *own] if image else [*own, *userland.parts]
    system += _for_the_outside(policy, userland)
    if resolves:
        system = plain_tcp.with_resolver(system)
    if image is None:
        targets = [policy.workdir, *(mount.target for mount in policy.mounts)]
        system = etc.with_etc(system, copy, targets, is_writable=policy.allow_root)
    granted: list[AnyMount] = []
    for grant in grants:
        system = [part for part in system if _survives(part, grant)]
        granted = [part for part in granted if not is_within(part.path, grant.mount.target)]
        granted += grant.parts()
    parts = [*system, *granted]
    if grants:
        parts += pins(Layout.of(parts))
    parts += _workdir(policy, parts, grants)
    return Layout.of(parts)


def _environment(
    policy: Policy, of_userland: Mapping[str, str], local_names: tuple[str, ...] = ()
) -> dict[str, str]:
    variables = with_java_options({**_FIXED_ENVIRONMENT, **of_userland}, policy.limits)
    variables["PATH"] = f"{PACKAGE_DIRECTORY}/bin:{variables['PATH']}"
    if policy.network.allow:
        variables |= proxy_settings.environment(rules_of(policy.network), local_names)
    variables |= {secret.name: secret.placeholder for secret in policy.secrets} | dict(policy.env)
    variables["PYTHONPATH"] = ":".join(filter(None, (variables.get("PYTHONPATH"), PACKAGE_DIRECTORY)))
    if policy.gpus:
        from .gpus import with_driver

        return with_driver(variables)
    return variables


def _for_the_outside(policy: Policy, userland: Userland) -> Iterator[Entry | Scratch]:
    """Where packages and certificates go. `sandbox` must not be able to plant what a root then runs."""
    owner: Owner = "root" if policy.allow_root else "sandbox"
    yield Scratch(PACKAGE_DIRECTORY, owner=owner)
    if policy.network.allow:
        yield Scratch(proxy_settings.DIRECTORY, owner=owner)
        # The caller's environment is read-only. This holds for its pip alone, not for a venv made inside.
        if userland.venv:
            settings = f"[install]\ntarget = {PACKAGE_DIRECTORY}\n"
            yield Entry(f"{userland.venv}/pip.conf", "file", settings, mode=0o644)


def _survives(part: Entry | AnyMount, grant: Grant) -> bool:
    """Whether a part of the system stays when a grant goes over it, as a mounted project's own .venv does."""
    mount, on_host = grant.mount, grant.host_path(part.path)
    if on_host is None:
        return True
    if isinstance(part, Entry):
        return mount.mode == "copy" or (part.kind == "link" and on_host == part.path)
    if not isinstance(part, Bind):
        return False
    if on_host != part.source and not is_within(part.path, "/etc") and part.path not in INDEXES:
        raise PolicyError(
            f"mounts: the target {mount.target} would cover {part.path}, which the sandbox needs in order to "
            "run. Choose another target, such as /data."
        )
    return on_host == part.source


def _workdir(
    policy: Policy, parts: list[Entry | AnyMount], grants: tuple[Grant, ...]
) -> list[Entry | Scratch]:
    workdir = str(policy.workdir)
    if policy.as_built and workdir == "/":
        return []
    check_placement("workdir", workdir)
    holders = [part for part in parts if not isinstance(part, Entry) and is_within(workdir, part.path)]
    holder = max(reversed(holders), key=lambda part: len(part.path), default=None)
    source = next((g.host_path(workdir) for g in grants if holder and holder.path == g.mount.target), None)
    if isinstance(holder, Bind):
        source = holder.source + workdir[len(holder.path) :]
    if source:
        if not os.path.isdir(source):
            raise PolicyError(f"workdir: {workdir} lies in a mount, and {source} is not a directory.")
        return []
    if policy.as_built:
        return [Entry(workdir, owner="sandbox")]  # it is part of the writable root
    is_shared = isinstance(holder, Scratch) and holder.path == workdir and holder.mode & 0o002
    return [] if is_shared else [Scratch(workdir)]
