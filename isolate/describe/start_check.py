"""The read-back at every start: what the backend claims, against what the host's kernel shows.

It runs before any code. What the host cannot see, such as the inside of another kernel, is taken from the
agent, which no code has had a chance to subvert at that point.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

from ..backends.base import WATCHDOG, Guest, WallWithInheritedFilter
from ..errors import BackendUnavailableError, ProtocolError, UnsupportedError
from ..linux import procfs
from ..linux.cgroups.ceilings import Ceiling, ceilings
from ..linux.idmap import is_privileged
from ..linux.lsm import is_confining
from ..linux.procfs import HostProcess, MountTable, Status
from ..plan import Plan
from ..plan.capabilities import kept_capabilities
from ..plan.layout import Bind, Mask, Scratch
from ..shared import Violation
from ..shared.checking import checked
from ..shared.constants import SPARE_PROCESSES
from ..shared.messages import ConfinementReport
from . import debugging, labels

Source = Literal["host", "guest", "policy"]

# The kernel rounds a size to pages, and a share of CPUs to microseconds.
_LARGEST_PAGE = 64 * 1024
_ROUNDING = 1.001

_HOW_TO_GET = {
    "cgroup": "Run under systemd, or name a delegated cgroup in ISOLATE_CGROUP, and set a limit.",
    "landlock": "It takes a kernel with `landlock` in its lsm= list, and a backend that shares that kernel.",
    "seccomp": "It takes a kernel with seccomp filters.",
    "namespaces": "Use another backend, on a host that allows unprivileged user namespaces.",
    "mac": "Set apparmor= or selinux= to a label that the host enforces.",
    "own_kernel": "Use backend='gvisor' or backend='firecracker'.",
    "vm": "Use backend='firecracker'.",
}


class WallError(BackendUnavailableError):
    """The backend started, and its wall is not as it claims."""


class Confinement(NamedTuple):
    """What the agent has put on itself, and so on all that it starts, set-id programs included."""

    source: Source
    capabilities: int
    no_new_privs: bool
    is_filtered: bool


class StartCheck:
    """Make it between the launch and the agent's first request. After that the agent is not dumpable."""

    def __init__(self, backend: str, plan: Plan, guest: Guest, cleanup: ExitStack) -> None:
        self.backend, self.plan, self.guest, self.wall = backend, plan, guest, guest.wall
        self.process: HostProcess | None = None
        self.runtime: HostProcess | None = None
        self.namespaces: dict[str, int] = {}
        self.report: ConfinementReport
        self._cleanup = cleanup
        self._filters_before = 0
        self._failure: OSError | None = None
        scratch = (m.path for m in plan.layout.mounts if isinstance(m, Scratch) and not m.layered)
        held_by = guest.mechanisms.get("disk")
        has_size = held_by == "tmpfs" or (plan.on_disk and held_by != WATCHDOG)
        self.storage = next(scratch, None) if has_size else None
        if self.wall.pid is not None:
            try:
                self.process = HostProcess(self.wall.pid, cleanup)
                # Root of a container may not look at another user's, so it is done only to check a claim.
                self.namespaces = self.process.own_namespaces() if self.wall.namespaces else {}
                self._filters_before = self.process.status().filters
                if self.sees_agent and procfs.hides_processes():
                    self.process = (
                        self.process.through_own_proc(cleanup) if "pid" in self.namespaces else None
                    )
            except OSError as error:
                self._failure = error  # if it has died, its last words are the better explanation

    @property
    def sees_agent(self) -> bool:
        return self.wall.kernel == "shared" and self.process is not None

    def enforce(self, messages: list[Any]) -> None:
        """Raise unless all that was claimed, and all that the policy requires, is in place."""
        try:
            self.report = checked(ConfinementReport, messages[0] if messages else {})
        except Violation as violation:
            raise ProtocolError(f"The agent's report of its confinement is malformed: {violation}.") from None
        try:
            if self._failure:
                raise self._failure
            if self.wall.runtime:
                self.runtime = HostProcess(self.wall.runtime(), self._cleanup)
            if self.plan.policy.apparmor or self.plan.policy.selinux:
                label = self.label() if self.sees_agent else None
                labels.check_applied(self.plan.policy, label, self.report["label_refusal"])
            # The table of mounts is the dearest part. Without grants, no policy has had a say in it.
            faults = list(self.faults(with_mounts=bool(self.plan.grants)))
            missing = sorted(layer for layer in self.plan.policy.require if not self.has(layer))
        except OSError as error:
            faults, missing = [f"it cannot be read back from the host's /proc ({error})"], []
        if faults:
            raise WallError(
                f"The {self.backend} backend's wall is not as it claims, so no code was run: "
                f"{'; '.join(faults)}.",
                "Run `isolate doctor` to find a backend that works here, and report this as a fault.",
            )
        if self.plan.policy.syscalls == "debug":
            debugging.check_trial(self.plan.policy, self.report.get("debugging"))
        if self.plan.policy.as_built and self.wall.kernel == "shared" and self.report["no_new_privs"]:
            raise UnsupportedError(
                "as_built: the sandbox has inherited no_new_privs, so set-id programs would not work. Run "
                "the caller and its engine without that, which systemd calls NoNewPrivileges."
            )
        if missing:
            raise UnsupportedError(
                f"require: on this host, the {self.backend} backend does not give {' or '.join(missing)}. "
                + " ".join(_HOW_TO_GET[layer] for layer in missing)
            )

    def has(self, layer: str) -> bool:
        match layer:
            case "cgroup":
                limits, mechanisms = self.plan.policy.limits, self.guest.mechanisms
                polled = any(getattr(limits, n) and mechanisms.get(n) == WATCHDOG for n in ("memory", "cpus"))
                return bool(self.ceilings()) and not polled
            case "landlock":
                return self.report["landlock"] > 0
            case "seccomp":
                return self.confinement(self.status()).is_filtered
            case "namespaces":
                return self.namespaces.keys() >= {"user", "mnt", "pid", "net", "ipc", "uts"}
            case "mac":
                return is_confining(self.label())
            case "own_kernel":
                return self.wall.kernel != "shared"
        return layer == "vm" and self.wall.kernel == "dedicated"

    def lack_of_plain_tcp(self) -> str:
        """Why the proxy's variables are the only way to a network that is allowed, if they are."""
        refusal = self.report.get("redirect_refusal")
        if not self.plan.has_proxy or refusal == 0:
            return ""
        if refusal is None:
            return f"the {self.backend} backend does not set it up"
        cause = errno.errorcode.get(refusal, "an unknown error")
        if refusal in (errno.EPERM, errno.EACCES):
            return f"the sandbox may not set up its own network ({cause}), as under AppArmor"
        remedy = ". Run `isolate setup` for this backend" * (self.wall.kernel == "dedicated")
        return f"the kernel refused the redirect ({cause}). Linux needs nft_chain_nat and nft_redir{remedy}"

    def status(self) -> Status | None:
        return self.process.status() if self.process else None

    def label(self) -> str | None:
        process = self.runtime or self.process
        return process.label() if process else None

    def confinement(self, status: Status | None) -> Confinement:
        if status and self.sees_agent:
            # A filter that it merely inherited, as from a container around the caller, does not count.
            is_filtered = status.filters > self._filters_before
            capabilities = status.capabilities | (0 if status.no_new_privs else status.bounding)
            return Confinement("host", capabilities, status.no_new_privs, is_filtered)
        report = self.report
        return Confinement(
            "guest", report["capabilities"], report["no_new_privs"] == 1, report["seccomp"] == 2
        )

    def ceilings(self, *, inherited: bool = True) -> dict[str, Ceiling]:
        if not (self.process and self.wall.cgroup):
            return {}
        return ceilings(os.fsdecode(self.process.read("cgroup")), self.wall.cgroup, inherited=inherited)

    def mounts(self) -> MountTable:
        """The host's mounts behind the guest's tree, by the guest's path."""
        root = self.wall.root
        return self.process.mounts(root) if self.process and root is not None else MountTable()

    def process_limit(self) -> tuple[int | None, Source]:
        if self.process and self.sees_agent:
            return self.process.process_limit(), "host"
        return (self.report["processes"] if self.report["processes"] >= 0 else None), "guest"

    def storage_size(self, mounts: MountTable) -> tuple[int | None, Source]:
        if self.sees_agent and self.storage and mounts.options(self.storage) and not self.plan.on_disk:
            return mounts.tmpfs_size(self.storage), "host"
        return (self.report["disk"] if self.report["disk"] > 0 else None), "guest"

    def faults(self, *, with_mounts: bool = True) -> Iterator[str]:
        mounts = self.mounts() if with_mounts else MountTable()
        yield from self._privilege_faults(self.status())
        yield from self._limit_faults(mounts)
        if shared := [kind for kind in self.wall.namespaces if kind not in self.namespaces]:
            yield f"it shares the caller's namespaces ({', '.join(shared)})"
        if self.runtime and self.runtime.status().filters <= self._runtime_baseline():
            yield "its runtime on the host has no seccomp filter"
        if with_mounts and self.wall.root is not None and (exposed := list(self._not_read_only(mounts))):
            yield f"these are not read-only mounts: {', '.join(exposed)}"

    def _runtime_baseline(self) -> int:
        """The filters that the runtime has inherited. If it is the first process, it may have begun early."""
        assert self.runtime
        if self.runtime.pid != self.wall.pid or isinstance(self.wall, WallWithInheritedFilter):
            return self._filters_before
        with ExitStack() as cleanup:
            return HostProcess(os.getpid(), cleanup).status().filters

    def _privilege_faults(self, status: Status | None) -> Iterator[str]:
        confinement = self.confinement(status)
        if confinement.capabilities & ~kept_capabilities(self.plan.policy):
            yield f"the agent has kept capabilities ({confinement.capabilities:#x})"
        if not confinement.no_new_privs and not self.plan.policy.as_built:
            yield "no_new_privs is not set"
        if not confinement.is_filtered:
            yield "the agent has no seccomp filter"
        if self.guest.setup.get("landlock") and not self.report["landlock"]:
            yield "Landlock was not applied"
        if status and 0 in status.uids and _has_real_root():
            yield "it runs as root of the host"

    def _limit_faults(self, mounts: MountTable) -> Iterator[str]:
        def is_held(name: str, found: dict[str, Ceiling]) -> bool:
            return name in found and found[name].value <= self.wall.cgroup[name] * _ROUNDING

        own = self.ceilings(inherited=False)
        for name in self.wall.cgroup:
            if not is_held(name, own) and not is_held(name, self.ceilings()):
                yield f"no cgroup holds limits.{name}"
        limits = self.plan.policy.limits
        for name, means in (("memory", self.guest.memory_in_use), ("cpus", self.guest.throttle)):
            if getattr(limits, name) and self.guest.mechanisms.get(name) == WATCHDOG and means is None:
                yield f"the watchdog has no means of holding limits.{name}"
        if limits.processes and self.guest.mechanisms.get("processes") == "rlimit":
            found = self.process_limit()[0]
            if found is None or found > limits.processes + SPARE_PROCESSES:
                yield "no resource limit holds limits.processes"
        if self.storage:
            size, source = self.storage_size(mounts)
            if (size is None and source == "host") or (size or 0) > limits.disk + _LARGEST_PAGE:
                yield "its storage is larger than limits.disk"

    def _not_read_only(self, mounts: MountTable) -> Iterator[str]:
        if mounts.options("/").startswith("rw") and not self.plan.has_writable_root:
            yield "/"
        for mount in self.plan.layout.mounts:
            is_closed = isinstance(mount, Mask) or (isinstance(mount, Bind) and not mount.writable)
            if is_closed and not mounts.is_read_only(mount.path):
                yield mount.path


def _has_real_root() -> bool:
    """False under `unshare -r`, where the id 0 is the caller's own, renamed."""
    return os.geteuid() != 0 or is_privileged()
