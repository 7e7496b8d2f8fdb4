"""The `process` backend: namespaces, an empty root, seccomp, Landlock and cgroups, on the host's kernel."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack

import attrs

from ..errors import UnsupportedError
from ..host import sockets
from ..linux.idmap import IdMap, is_privileged
from ..linux.meter import ON_DISK, Meter
from ..plan import Plan
from ..plan.devices import device_parts
from ..plan.layout import Entry, Layout
from ..plan.sizing import sized
from ..plan.skeleton import SANDBOX_ID
from ..shared import landlock
from ..shared.constants import SPARE_PROCESSES
from .base import Backend, DescriptorStream, Guest, GuestPreparingNext
from .support import bundle
from .support.launcher import installation
from .support.launcher.compartment import LaunchSpec, launch
from .support.launcher.failures import explaining_failures
from .support.launcher.orders import DEVPTS, PROC
from .support.limits import hold_limits
from .support.override import override


@attrs.frozen
class Process(Backend):
    """The quickest wall. It needs no outside program, and shares the host's kernel."""

    name = "process"
    takes_label = True
    keeps_files_on_disk = True
    passes_gpus = True

    @override
    @explaining_failures()
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        plan, disk = plan.unpacked(cleanup), None
        if plan.on_disk:
            from .support.disk import place, shared_kernel

            plan = place.checked(plan)
        launch_spec = _launch_spec(plan)
        if plan.on_disk:
            disk = shared_kernel.Disk(plan, launch_spec, cleanup)
            launch_spec = disk.launch_spec
        if installation.find():
            launch_spec = _with_new_python(launch_spec, plan)
        ours, theirs = sockets.pair()
        cleanup.enter_context(ours)
        with theirs:
            compartment = launch(launch_spec, theirs.fileno(), theirs.fileno(), cleanup)
        abi = landlock.abi()
        guest = GuestPreparingNext(
            prepare_next=compartment.prepare_next,
            stream=DescriptorStream(ours.fileno(), ours.fileno()),
            plan=plan,
            preamble=bundle.pack() if launch_spec.argv else b"",
            preloaded=bool(launch_spec.preload),
            setup=plan.landlock_setup(abi) | {"netfilter": "nftables"} | plan.built_setup(),
            wall=compartment.wall(launch_spec, root=""),
            mechanisms={"processes": compartment.mechanism_for_processes("rlimit"), "disk": "tmpfs"},
            last_words=compartment.last_words,
        )
        meter = Meter(compartment.root, cleanup, storage=ON_DISK if disk else None)
        cleanup.callback(meter.kill_together)
        hold_limits(guest, plan.policy.limits, compartment.cgroups, meter)
        if disk:
            disk.hold(guest, compartment.cgroup, cleanup)
        return guest


@explaining_failures()
def try_namespaces(cleanup: ExitStack) -> None:
    """Set up empty namespaces. Some hosts let them be made, and then refuse what is done in them."""
    launch_spec = LaunchSpec(
        name="trial",
        layout=Layout.of([Entry("/proc"), *device_parts()]),
        kernel_mounts=(PROC, DEVPTS),
        storage_size=1,
        ids=IdMap.choose(with_pool=False),
        owner_inside=SANDBOX_ID,
        id=SANDBOX_ID,
        memory=None,
        processes=None,
        cpus=None,
    )
    null = cleanup.enter_context(open(os.devnull, "r+b", buffering=0)).fileno()  # noqa: SIM115
    launch(launch_spec, null, null, cleanup)


def _launch_spec(plan: Plan) -> LaunchSpec:
    policy, limits = plan.policy, plan.policy.limits
    ids = IdMap.choose(with_pool=policy.allow_root)
    image, image_ids = plan.image_at("/")
    if policy.allow_root and not plan.built and min(ids.users.pool_size, ids.groups.pool_size) < SANDBOX_ID:
        raise UnsupportedError(
            "allow_root: on a shared kernel, more users need subordinate ids. Install newuidmap (package "
            "uidmap) and add yourself to /etc/subuid and /etc/subgid, or use backend='gvisor'."
        )
    for device in policy.devices:
        _check_device(device)
    gpus = plan.gpus.kernel_parts() if plan.gpus else ()
    layout = Layout.of([*plan.layout.entries, *plan.layout.mounts, *device_parts(policy.devices), *gpus])
    return LaunchSpec(
        name=plan.id,
        layout=sized(layout, limits),
        kernel_mounts=(PROC, DEVPTS),
        storage_size=plan.storage_size,
        ids=ids,
        owner_inside=plan.user if plan.built else SANDBOX_ID,
        id=0 if policy.allow_root else SANDBOX_ID,
        owners=plan.owners if policy.allow_root else None,
        image=image and attrs.evolve(image, writable=plan.has_writable_root),
        image_ids=image_ids,
        preload=plan.shared_preload,
        is_reusable=_has_only_system_files(plan),
        memory=limits.memory,
        processes=limits.processes and limits.processes + SPARE_PROCESSES,
        cpus=limits.cpus,
    )


def _has_only_system_files(plan: Plan) -> bool:
    """Whether its root has nothing that was granted, and nothing that only one sandbox may have."""
    policy = plan.policy
    is_granted = plan.granted_binds or policy.devices or plan.gpus or plan.image_can_change or plan.service
    return not (is_granted or plan.on_disk or policy.allow_root or policy.as_built)


def _with_new_python(launch_spec: LaunchSpec, plan: Plan) -> LaunchSpec:
    """The installed launcher never becomes the agent, so a Python starts in the root, before seccomp."""
    from .support import wrapped

    python = wrapped.python_in_root(plan, "sandboxes start through the installed launcher here")
    return attrs.evolve(
        launch_spec,
        argv=wrapped.agent_command(python),
        environment=wrapped.homeless_environment(),
        preload=(),
    )


def _check_device(device: str) -> None:
    if device.startswith("/dev/pts/") or device == "/dev/ptmx":
        raise UnsupportedError(f"devices: {device} would clash with the sandbox's own terminals. Use a PTY.")
    usable = os.stat(device).st_mode & stat.S_IROTH if is_privileged() else os.access(device, os.R_OK)
    if not usable:
        raise UnsupportedError(
            f"devices: the sandbox's unprivileged user could not open {device}. Run as an ordinary user "
            "who may use it, or open its mode to everyone."
        )
