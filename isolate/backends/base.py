"""The interface of a backend. It is provisional: it may change between releases.

A backend only builds the wall. It turns a plan into a running agent and a byte stream to it, says what it
enforced, and destroys it. Running code, files, output and timeouts all travel over that stream.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import attrs

from ..shared.messages import BackendSetup

if TYPE_CHECKING:
    from pathlib import Path

    from ..linux.meter import Meter
    from ..plan import Plan

# The mechanism of a limit that nothing holds but the host's polling.
WATCHDOG = "watchdog"


class Stream(Protocol):
    """Bytes to and from the agent. Neither call blocks: both raise `BlockingIOError` instead."""

    @property
    def read_fd(self) -> int: ...

    @property
    def write_fd(self) -> int: ...

    def read(self, size: int) -> bytes: ...

    def write(self, data: memoryview) -> int: ...


@attrs.frozen
class DescriptorStream:
    """A stream over two pipes, or over one socket. Whoever opened the descriptors closes them."""

    read_fd: int
    write_fd: int

    def __attrs_post_init__(self) -> None:
        os.set_blocking(self.read_fd, False)
        os.set_blocking(self.write_fd, False)

    def read(self, size: int) -> bytes:
        return os.read(self.read_fd, size)

    def write(self, data: memoryview) -> int:
        return os.write(self.write_fd, data)


class Throttle(Protocol):
    """What the watchdog needs in order to hold `limits.cpus`."""

    def cpu_time(self) -> float: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...


@attrs.frozen
class MemoryGauge:
    """A `memory_in_use` that the watchdog's process can make for itself, as it cannot any other function."""

    meter: Meter
    limit: int

    def __call__(self) -> int:
        return self.meter.memory_in_use(self.limit)


@attrs.frozen(kw_only=True)
class Wall:
    """What a backend claims. `isolate.describe` reads each claim back on the host, before any code runs.

    Attributes:
        kernel: Whose kernel answers the guest's system calls.
        pid: The host process from which all of the sandbox's others descend, if the host can see it. On a
            shared kernel it is the agent. It has to be dumpable when `launch` returns.
        runtime: Finds the host process that plays the guest's kernel or machine. It must be under seccomp.
        namespaces: The kinds, as in /proc/PID/ns, that `pid` does not share with the caller.
        cgroup: What the cgroup of `pid` allows at most, of "memory", "cpus" and "processes".
        root: Where `pid` has the plan's layout mounted, if it has: "" for its own root.
        grants: What Landlock allows, if the backend has applied it rather than leave that to the agent.
        not_covered: What this wall leaves open, by a short name. These override the general entries.
    """

    kernel: Literal["shared", "user-space", "dedicated"] = "shared"
    pid: int | None = None
    runtime: Callable[[], int] | None = None
    namespaces: tuple[str, ...] = ()
    cgroup: Mapping[str, float] = attrs.field(factory=dict)
    root: str | None = None
    grants: Mapping[str, str] = attrs.field(factory=dict)
    not_covered: Mapping[str, str] = attrs.field(factory=dict)


class WallWithInheritedFilter(Wall):
    """Its first process got a seccomp filter from our launcher. That confines nothing, and must not count."""


@attrs.define(kw_only=True)
class Guest:
    """A running agent, as a backend hands it over. The optional members are what this backend can offer.

    Attributes:
        stream: The way to the agent.
        plan: The plan that was carried out, if the backend has completed it with `Plan.unpacked`.
        preamble: Bytes to send before the first frame, such as the agent's own code.
        setup: What the agent has to apply at this depth, beyond what the plan says.
        wall: What the host can check of the wall.
        mechanisms: What holds each of the limits "memory", "cpus", "processes" and "disk", and any on I/O.
        disk_fault: Says why the sandbox has to end because of its disk, or nothing. It must not block.
        preloaded: Whether the agent already holds the plan's `shared_preload`.
        last_words: What the runtime has printed, to explain its death.
        oom_kills: How often the kernel has killed a process of the sandbox for memory.
        memory_in_use: Given when the host has to watch memory, since no kernel would kill the workload first.
        throttle: Given when the host has to hold `limits.cpus`. This and `memory_in_use` are polled in the
            caller's own process, and so only while that runs, unless they come from `meter`.
        meter: The host's view of the sandbox's processes, as `launch_wrapped` gives it.
        checkpoint: Save the running guest, whose stream is at rest, and let it go on.
        restored: Whether it is a copy out of a checkpoint, whose agent has had its setup already.
        reconnect: A new stream, after the old one was paused and cut, as a VM snapshot does.
        has_loopback: Whether the guest has a loopback of its own. A network and forwards need one.
        mirror_size: Given when "ro" and "rw" mounts are not live: the room for the guest's copies of them.
            The client keeps those up to date, through the writable view that `setup["mirror"]` names.
        reply_timeout: Seconds that the agent gets to answer, before the sandbox is destroyed.
    """

    stream: Stream
    plan: Plan | None = None
    preamble: bytes = b""
    setup: BackendSetup = attrs.field(factory=BackendSetup)
    wall: Wall = attrs.field(factory=Wall)
    mechanisms: Mapping[str, str]
    disk_fault: Callable[[], str] | None = None
    preloaded: bool = False
    last_words: Callable[[], str]
    oom_kills: Callable[[], int] | None = None
    memory_in_use: Callable[[], int] | None = None
    throttle: Throttle | None = None
    meter: Meter | None = None
    checkpoint: Callable[[], Checkpoint] | None = None
    restored: bool = False
    reconnect: Callable[[], Stream] | None = None
    has_loopback: bool = True
    mirror_size: int | None = None
    reply_timeout: float = 5.0
    # The keyword under which backends written for the first release give `reply_timeout`.
    patience: float | None = attrs.field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        self.reply_timeout = self.patience or self.reply_timeout


@attrs.define(kw_only=True)
class GuestPreparingNext(Guest):
    """Its backend prepares a later start, in the time in which the caller would wait for the agent."""

    prepare_next: Callable[[], None]


@runtime_checkable
class Adapting(Protocol):
    """A backend that cannot give the guest the usual world."""

    def adapt(self, plan: Plan) -> Plan:
        """The plan as it can be carried out, with its `differences`. Nothing has started yet."""
        ...


@runtime_checkable
class Checkpointing(Protocol):
    """A backend whose guests may have a `checkpoint`. That gives it templates, and `fork(memory=True)`."""

    def can_checkpoint(self) -> bool: ...


@runtime_checkable
class HasStartTimeout(Protocol):
    """A backend whose start can hang. If it gives up before `doctor` kills it, it can say why."""

    def with_start_timeout(self, seconds: float) -> Backend: ...


@runtime_checkable
class Backend(Protocol):
    """What builds a wall.

    One whose agent is on the host's kernel may set `takes_label = True`, for `apparmor` and `selinux`.
    One that honours `Plan.on_disk` sets `keeps_files_on_disk = True`. No other is given such a plan.
    Likewise, one that honours `Plan.gpus` sets `passes_gpus = True`.
    """

    @property
    def name(self) -> str:
        """What `Sandbox.backend` and errors call it."""
        ...

    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        """Start the agent behind the wall.

        Register each resource with `cleanup` as it is acquired. Closing `cleanup` destroys the sandbox,
        from any thread, and also follows a failed launch. Raise `UnsupportedError` for a setting that
        cannot be honoured, and `BackendUnavailableError` if the host lacks something.
        """
        ...


class Checkpoint(Backend, Protocol):
    """A saved guest. Each launch starts a copy of it, for a plan with the same wall and files."""

    def suits(self, plan: Plan) -> bool:
        """Whether a copy would still be what a new start gives."""
        ...

    def discard(self) -> None:
        """Free what it takes on the host, as collecting it would. Copies that are running go on."""
        ...


@runtime_checkable
class Exportable(Protocol):
    """A checkpoint that can outlast this process. Its backend is `Importing`."""

    def export(self, directory: Path) -> dict[str, Any]:
        """Put its files in an empty directory, and return all else that it takes, as plain data."""
        ...


@runtime_checkable
class Importing(Checkpointing, Protocol):
    """A backend whose sandboxes keep their memory when a service pauses them."""

    def import_checkpoint(self, directory: Path, facts: dict[str, Any]) -> Checkpoint:
        """What `export` left, which stays as it is. Raise `SnapshotError` if the runtime has changed."""
        ...


def has_watched_disk(plan: Plan, guest: Guest) -> bool:
    """Whether its files lie on the host's disk, with no quota but a watchdog."""
    return guest.mechanisms.get("disk") == WATCHDOG and plan.on_disk
