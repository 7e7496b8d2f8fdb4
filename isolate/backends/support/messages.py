"""Every message between the caller and its helpers, and the first that it sends to a container or a microVM.

The helpers never load this module. Those of the guest agent are in `shared.messages`.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, final

from ...shared.messages import Entry

if TYPE_CHECKING:
    from ...shared.libc import Step


class Nothing(TypedDict):
    """A greeting, or an answer that is all in its descriptors."""


class Failure(TypedDict):
    """An `OSError` of a helper's."""

    errno: int | None
    message: str
    step: "Step | None"


# The fork server.


class ServerOrders(TypedDict):
    """When the caller has gone, the server removes the cgroups in `parents` that begin with `prefix`."""

    parents: Sequence[str]
    prefix: str
    preload: Sequence[str]


class Preloaded(TypedDict):
    """`failure` names the module that could not be imported, and why."""

    failure: str | None


class SpawnRequest(TypedDict):
    """It comes with the child's end of a setup socket. The answer repeats `number`.

    With `ahead`, the server keeps the child as a spare. A later request takes it, with that `number`
    as its `ticket`.
    """

    flags: int
    number: int
    ahead: NotRequired[bool]
    ticket: NotRequired[int]


@final
class Spawned(TypedDict):
    """It comes with a pidfd. The signal `ending` ends all of the child's sandbox."""

    number: int
    pid: int
    ending: int


@final
class NotSpawned(Failure):
    number: int


class Marshalled(TypedDict):
    orders: bytes


# Building a root.


class HostMount(TypedDict):
    """`fd` indexes a descriptor of the source. `identity` is the device and inode that it must have."""

    kind: Literal["host"]
    path: str
    source: str
    writable: bool
    device: bool
    fd: NotRequired[int]
    identity: NotRequired[str]


class OwnMount(TypedDict):
    """One of the root's own entries, put back over whatever covers it."""

    kind: Literal["own"]
    path: str
    writable: bool


class LayeredMount(TypedDict):
    """A directory that shows the image's files too, and stays writable."""

    kind: Literal["layered"]
    path: str


class MaskMount(TypedDict):
    """An empty entry of the root's own, over a hidden part of a mount."""

    kind: Literal["mask"]
    path: str


class RepeatedMount(TypedDict):
    """A part of an earlier mount, mounted over itself."""

    kind: Literal["again"]
    path: str
    writable: bool


class ProcMount(TypedDict):
    kind: Literal["proc"]
    path: str
    hidden: list[str]
    read_only: list[str]


class DevptsMount(TypedDict):
    kind: Literal["devpts"]
    path: str
    options: str


MountStep = HostMount | OwnMount | LayeredMount | MaskMount | RepeatedMount | ProcMount | DevptsMount


class StorageOrders(TypedDict):
    """With a `disk`, that holds all that can be written.

    An overlay on it that `is_volatile` never syncs. Any other syncs the host's whole file system as it goes.
    """

    disk: NotRequired[HostMount]
    is_volatile: NotRequired[bool]
    hostname: str
    tmpfs_options: str
    entries: list[Entry]
    owners: dict[str, tuple[int, int]] | None


class RootOrders(StorageOrders):
    """With `first_is_image`, the first of `mounts` is laid beneath the entries."""

    mounts: list[MountStep]
    first_is_image: bool
    writable_root: bool
    as_built: NotRequired[bool]


class JoinOrders(TypedDict):
    """They come with a sandbox's stdio, and the descriptors that they index."""

    cgroup_entrances: list[int]


class ChildOrders(RootOrders, JoinOrders):
    """For a child of the fork server. They come with its stdio, and the descriptors that they index.

    With no `argv`, it becomes the agent. With `parent_uid`, it stays under that id as the parent of `argv`.
    Orders that come `ahead` have no stdio and no cgroup, and get no answer. `JoinOrders` follow.
    """

    ahead: NotRequired[bool]
    id: int
    may_set_groups: bool
    argv: list[str]
    environment: dict[str, str]
    is_runsc: bool
    parent_uid: int | None


# A container's first process.


class ImageOrders(TypedDict):
    """For a remote engine. `placed` may not lie behind a link, and `fresh` start empty."""

    tree: str
    volumes: Sequence[str]
    workdir: str | None
    placed: list[str]
    fresh: list[str]


class ContainerOrders(RootOrders):
    """With `all_ids`, the container's root trades places with the uid and gid in `swapped`.

    `subordinate` are the host's uid and gid that the container's id 1 has to be.
    """

    all_ids: bool
    swapped: tuple[int, int]
    subordinate: tuple[int, int] | None
    proc: ProcMount
    image: ImageOrders | None


class ContainerReport(TypedDict):
    """The Landlock ABI, and what the engine has really set. No limit is 0, or else very large."""

    landlock: int
    memory: int
    swap_is_held: bool
    cpu_quota: int


FaultKind = Literal["mount", "ids", "other ids", "source", "other"]


class ContainerFault(TypedDict):
    fault: FaultKind
    message: str


# A microVM's first process.


class MirrorDisk(TypedDict):
    device: str
    entries: list[Entry]


class VmOrders(RootOrders):
    """`mount_points` says of each whether it is a directory, and `cgroup` has the text for each file."""

    id: int
    image_device: str | None
    storage_device: str | None
    mount_points: dict[str, bool]
    mirror: MirrorDisk | None
    cgroup: dict[str, str]
    seed: bytes


# The landlock backend's supervisor.


class Quotas(TypedDict):
    disk: int
    processes: int | None
    spare: int


class SupervisorOrders(TypedDict):
    """They come with the agent's stdio, and then the entrances of its cgroup."""

    abi: int
    ids: tuple[int, int] | None
    top: str
    entries: list[Entry]
    grants: dict[str, str]
    supervisors_grants: dict[str, str]
    filter: bytes
    calls: dict[str, int]
    writable: list[str]
    shared_memory: str
    etc: str | None
    made_up: dict[str, str]
    watched: Quotas
    most_tasks: int | None
    largest_file: int | None


class Supervising(TypedDict):
    supervisor: int
    agent: int


# The watchdogs of directories on disk.


class WatchDirectory(TypedDict):
    """It comes with its line, the directory's lock, and the sandbox's pidfd, /proc and user namespace.

    `free` is the room that the host's disk had while the directory was empty.
    """

    path: str
    limit: int
    leeway: int
    free: int
    is_privileged: bool


# All that travels through `launcher.records`.
Record = (
    Nothing
    | Failure
    | ServerOrders
    | Preloaded
    | SpawnRequest
    | Spawned
    | NotSpawned
    | Marshalled
    | ChildOrders
    | JoinOrders
    | SupervisorOrders
    | Supervising
    | WatchDirectory
)


# The watchdog.


class WatchedLimits(TypedDict):
    """None where the watchdog's process has nothing to hold."""

    reply_timeout: float
    lifetime: float | None
    memory: int | None
    cpus: float | None


class Watch(WatchedLimits):
    """It comes with a pidfd of the first process, and the root from which to make the class `meter`."""

    op: Literal["watch"]
    slot: int
    meter: str
    arguments: Mapping[str, int | None]


class Wake(TypedDict):
    """A call is starting, so memory has to be watched closely."""

    op: Literal["wake"]
    slot: int
