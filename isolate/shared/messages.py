"""Every message between the host and the guest agent. Each travels as a dict of `plain` data.

The guest imports this module only for the type checker, and it is not sent into the sandbox: importing
`typing` would slow every start. The guest trusts what it is sent. The host passes what it is sent through
`checking.checked`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, Required, TypedDict

# Starting.


class Entry(TypedDict):
    """A directory, file or link that the sandbox starts with."""

    path: str
    kind: Literal["directory", "file", "link"]
    content: str
    mode: int
    owner: str


class StorageMount(TypedDict):
    path: str
    kind: str


class Storage(TypedDict):
    """The arguments of `guest.storage.mount_scratch`."""

    base: str
    entries: list[Entry]
    owners: dict[str, tuple[int, int]] | None
    mounts: list[StorageMount]
    layered_root: bool
    keeps_owners: bool


class LandlockRules(TypedDict):
    grants: dict[str, str]
    version: int


class Label(TypedDict):
    apparmor: str | None
    selinux: str | None


class ProxySettings(TypedDict):
    port: int
    files: dict[str, str]


class RedirectRule(TypedDict):
    """For TCP to a block of addresses. The first rule that matches decides. Ranges include both ends."""

    address: bytes
    mask: bytes
    ports: tuple[int, int]
    source_ports: tuple[int, int]
    redirect: bool


class RedirectSettings(TypedDict):
    """`port` is the proxy's. `sources` has an address to connect from, for each IP version that is routed."""

    port: int
    resolver: str
    sources: list[bytes]
    loopback_ports: list[tuple[int, int]]
    rules: list[RedirectRule]


class Account(TypedDict):
    uid: int
    gid: int
    groups: list[int]


class AsBuilt(TypedDict):
    """`user` is the one that code runs as by default. For `assists_renames`, see `guest.renames`."""

    user: Account
    assists_renames: bool


class BackendSetup(TypedDict, total=False):
    """What a backend adds to the start request, or replaces in it."""

    processes: int | None
    seccomp: bytes
    workload_seccomp: bytes | None
    landlock: LandlockRules | None
    storage: Storage
    swap_ids: bool
    disown: list[str]
    proc_options: str
    covers: dict[str, str]
    mend_tty: bool
    as_built: AsBuilt
    own_kernel_settings: dict[str, str]
    supervised: bool
    largest_file: int
    # Only for an agent that starts with capabilities over a network namespace of the sandbox's own.
    netfilter: Literal["nftables", "iptables"]
    oom_counter: str
    mirror: str | None


class StartRequest(BackendSetup):
    """`measured` is a path on the file system whose size is to be reported.

    The workload runs on `cores` of those that there are, from the `first_core` on.
    `pipes_cores` says that its kernel is the host's, and pipes core dumps to a program there.
    """

    op: Literal["start"]
    env: dict[str, str]
    workdir: str
    packages: str
    allow_root: bool
    capabilities: int
    debug: bool
    pipes_cores: bool
    label: Label
    python: list[str] | None
    reply_timeout: float
    measured: str | None
    cores: int | None
    first_core: int
    proxy: NotRequired[ProxySettings]
    redirect: NotRequired[RedirectSettings]


class RenewRequest(TypedDict):
    """The first request to a copy out of a checkpoint."""

    op: Literal["renew"]
    env: dict[str, str]
    proxy: NotRequired[ProxySettings]


class DebuggingReport(TypedDict):
    """How a trial of ptrace went. `refusal` is an errno, or 0."""

    agent_is_open: bool
    refusal: int


class ConfinementReport(TypedDict):
    """The answer to both: what the guest's kernel says of the agent."""

    capabilities: int
    no_new_privs: int
    seccomp: int
    landlock: int
    label_refusal: int
    redirect_refusal: NotRequired[int]
    processes: int
    disk: int
    core_limit: int
    debugging: NotRequired[DebuggingReport]
    began: NotRequired[int]  # by the clock that stamps its files


class PreloadRequest(TypedDict):
    op: Literal["preload"]
    names: Sequence[str]


class PreloadAnswer(TypedDict):
    failure: str | None


class ShedRequest(TypedDict):
    """Kill the largest process, since the sandbox has passed its limit on memory."""

    op: Literal["shed"]


# Running code.


class JobOptions(TypedDict, total=False):
    """`follow` is for a handle: the agent names the process, and goes on relaying after its exit.

    The host stops a job after `timeout`. So does the agent, in case the host is not running just then.
    """

    stdin: bool
    timeout: float
    cpu_time: float
    max_output: int
    follow: bool


class ProcessOptions(JobOptions, total=False):
    user: str | None
    cwd: str | None
    env: Mapping[str, str] | None
    terminal: tuple[int, int]
    # For a step of a build: `env` is all of its variables, and nothing that it started outlives it.
    only_env: bool
    ends_children: bool


class ToolDescription(TypedDict):
    """`parameters` is as in a `def`, with its brackets."""

    doc: str | None
    parameters: str | None
    annotations: dict[str, str]


class ToolOffer(TypedDict):
    """`descriptions` encodes one for each name. `max_size` is for plain data, and `max_data` for the rest."""

    descriptions: bytes
    max_size: int
    max_data: int


class DataOptions(TypedDict):
    """`codec` is the package `data`. Variables of these `sizes` come on stdin, ahead of the input."""

    codec: bytes
    limit: int
    sizes: dict[str, int]


class PythonOptions(TypedDict, total=False):
    """`variables` are those of plain data. The others' bytes are `attached` until the request is sent."""

    variables: dict[str, bytes]
    data: DataOptions
    attached: list[memoryview]
    preload: Sequence[str]
    tools: ToolOffer


class Launch(TypedDict, total=False):
    """How a further interpreter starts. `package` is for `guest.late`. Python has no `driver`."""

    package: Required[bytes]
    env: Required[Mapping[str, str] | None]
    driver: str
    programs: list[str]
    arguments: list[str]


class FurtherOptions(TypedDict, total=False):
    """For the further `interpreter` of that id, whose first cell has its `launch`.

    `env` is for this cell alone. A driver takes it, and the variables, as `bindings` in its own language.
    """

    interpreter: str
    launch: Launch
    user: str | None
    cwd: str | None
    env: Mapping[str, str]
    bindings: list[str]


class CellRequest(JobOptions, PythonOptions, FurtherOptions):
    """Without `code`, it only starts the interpreter. `installs` counts those made into `packages`."""

    op: Literal["cell"]
    # The code is an expression, whose value is sent as data. An error calls the value by this name.
    get: NotRequired[str]
    code: str | None
    workdir: str
    installs: NotRequired[int]
    packages: NotRequired[str]


class ResetRequest(JobOptions):
    """With `close`, the interpreter's cells are stopped and not waited for, and it takes no more."""

    op: Literal["reset"]
    interpreter: NotRequired[str]
    close: NotRequired[bool]


class ScriptRequest(ProcessOptions, PythonOptions):
    """With `agents_python`, it runs in a fork of the agent even where the code has a Python of its own."""

    op: Literal["script"]
    code: str
    argv: list[str]
    wants_value: bool
    agents_python: NotRequired[bool]


class CommandRequest(ProcessOptions):
    """The first of `programs` that exists is run."""

    op: Literal["command"]
    programs: list[str]
    arguments: list[str]


class Control(TypedDict, total=False):
    """From the host to a job that is under way. It has one of these."""

    stop: bool
    signal: int
    resize: tuple[int, int]
    # A question's ticket, a piece of its `CellAnswer`, and whether it is the last.
    answer: tuple[int, bytes, bool]


class Started(TypedDict):
    pid: int


class Outcome(TypedDict, total=False):
    """How a job ended. `verdict` is the limit for which the guest itself ended it, or a part of it."""

    exit_code: Required[int]
    cpu_time: Required[float]
    peak_memory: Required[int]
    signal: int
    verdict: Literal["timeout", "cpu", "memory"]
    state_lost: bool


class PythonError(TypedDict):
    name: str
    message: str
    traceback: str


class PythonReply(TypedDict, total=False):
    """From a cell or a script, on the reply lane. `value` is encoded once more, so that it is bounded."""

    value: bytes
    outputs: list[dict[str, Any]]
    error: PythonError
    truncated: bool


class CellQuestion(TypedDict):
    """From a running cell, on the lane of outputs."""

    op: Literal["magics", "install"]
    requirements: NotRequired[list[str]]


class CellAnswer(TypedDict, total=False):
    """`package` is the magics' code. With `has_network`, a refused install may be tried by pip itself."""

    package: bytes
    installed: dict[str, str]
    directory: str
    error: str
    has_network: bool


class ToolQuestion(TypedDict):
    """`data` has the arguments and the keywords, if they are not plain. No `name` asks for the codec."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    data: NotRequired[bytes]


class ToolError(TypedDict):
    """`base` is the nearest built-in class of the exception."""

    name: str
    base: str
    message: str


class ToolAnswer(TypedDict, total=False):
    value: object
    data: bytes
    error: ToolError


# Sockets.


class _FromPeer(TypedDict, total=False):
    source: int
    wait: float  # seconds for which to go on trying


class DialRequest(_FromPeer):
    """From the host, for a connection through a forward, or from the service of a stack with that number."""

    op: Literal["dial"]
    port: int


class ConnectRequest(TypedDict):
    """From the guest, for a connection to the proxy. A plain one has the `host` and `port` dialled."""

    op: Literal["connect"]
    host: NotRequired[str]
    port: NotRequired[int]


class ResolveRequest(TypedDict):
    """From the guest, for a name that a program looks up. `KNOWN` or `UNKNOWN` comes back on stdout."""

    op: Literal["resolve"]
    name: str


class SocketReset(TypedDict):
    reset: bool


# Files. Their content travels on stdin and stdout.


class _Task(TypedDict):
    path: str


class ListTask(_Task):
    action: Literal["list"]


class ReadTask(_Task):
    action: Literal["read"]
    max_bytes: int


class WriteTask(_Task):
    """`spare` is a directory for a draft that cannot lie beside its file.

    A small file's `content` comes here. Any other comes on stdin: as it is, given its `size`, or in frames.
    """

    action: Literal["write"]
    spare: str
    content: NotRequired[bytes]
    size: NotRequired[int]


class FillTask(_Task):
    """Give a "copy" of one file its first content."""

    action: Literal["fill"]
    mode: int
    modified: int


class PackTask(_Task):
    """`hidden` and `skipped` are left out, as are the host's own files, whose names start with `drafts`."""

    action: Literal["pack"]
    hidden: list[str]
    skipped: list[str]
    drafts: str


class UnpackTask(_Task):
    """A tree goes to `path`, and one file to `file_path`."""

    action: Literal["unpack"]
    file_path: str
    spare: str


class StatTask(_Task):
    action: Literal["stat"]
    follow_symlinks: bool


class MkdirTask(_Task):
    action: Literal["mkdir"]
    parents: bool
    exist_ok: bool


class RemoveTask(_Task):
    action: Literal["remove"]
    recursive: bool


class FingerprintsTask(_Task):
    action: Literal["fingerprints"]
    skipped: list[str]


class ContentsTask(_Task):
    """The paths come on stdin, between NULs. `each` and `in_all` bound the bytes that are sent."""

    action: Literal["contents"]
    each: int
    in_all: int


class GivenEntry(Entry):
    """`id` is its owner's number, where there are several users."""

    id: int | None


class SaveTask(_Task):
    action: Literal["save"]
    skipped: list[str]
    given: list[GivenEntry]
    layered: bool


class RestoreTask(_Task):
    """Records of `saved` come on stdin. Their paths are appended to `path`."""

    action: Literal["restore"]
    mount_points: list[str]


FileTask = (
    ListTask
    | ReadTask
    | WriteTask
    | FillTask
    | PackTask
    | UnpackTask
    | StatTask
    | MkdirTask
    | RemoveTask
    | FingerprintsTask
    | ContentsTask
    | SaveTask
    | RestoreTask
)


class WorkerOptions(JobOptions, total=False):
    """`room` is the bytes and the items that the answer may take."""

    room: tuple[int, int]


class FileRequest(WorkerOptions):
    """With `keep_below`, a worker that has taken fewer bytes of memory stays for its user's next request."""

    op: Literal["file"]
    task: FileTask
    user: str | None
    keep_below: NotRequired[int]


class FileError(TypedDict):
    errno: int
    message: str
    filename: str | None


class FileAnswer(TypedDict, total=False):
    value: object
    error: FileError


class FileStatus(TypedDict):
    """The value of "stat", and of each entry of "list"."""

    name: str
    kind: Literal["file", "directory", "link", "other"]
    size: int
    mode: int
    modified: float


class TreeEntry(TypedDict):
    """Comes before each member of a tree that is packed. `names` lead to it from the top.

    Hard links to one file have the same `group`. Any other member has 0.
    """

    names: tuple[str, ...]
    kind: str
    mode: int
    modified: int
    target: str
    group: int


# Mounts that are not live. Each task's `path` is the top of one mount.

# Kind, permission bits, size, times of modification and change, inode.
Stamp = tuple[str, int, int, int, int, int]


class SurveyTask(_Task):
    """For each mount, the paths to skip and the summary that the host has already."""

    action: Literal["survey"]
    mounts: dict[str, tuple[list[str], int | None]]


class PathsTask(_Task):
    action: Literal["digests", "send"]
    paths: list[str]


class DeleteTask(_Task):
    action: Literal["delete"]
    expected: dict[str, Stamp]


class ReceiveTask(_Task):
    """For each path that is sent, where it goes and what must be there now."""

    action: Literal["receive"]
    wanted: dict[str, tuple[str, Stamp | None]]
    directories: list[str]


MirrorTask = SurveyTask | PathsTask | DeleteTask | ReceiveTask


class MirrorRequest(WorkerOptions):
    op: Literal["mirror"]
    task: MirrorTask


class MountSurvey(TypedDict):
    """`files` is left out if the host has this `summary` already."""

    summary: int
    files: dict[str, Stamp] | None


class MirroredFile(TypedDict, total=False):
    """Comes before each file of a mount. `stranger` means that its owner is not the mount's."""

    path: Required[str]
    failure: str
    stamp: Stamp
    target: str
    stranger: bool


class Receipt(TypedDict):
    """`done` has each file's stamp at its sender, and at its receiver."""

    done: dict[str, tuple[Stamp, Stamp]]
    failures: dict[str, str]


CodeRequest = CellRequest | ResetRequest | ScriptRequest | CommandRequest
JobRequest = CodeRequest | FileRequest | MirrorRequest
# What opens a channel, and what is then sent on one.
Request = (
    StartRequest
    | RenewRequest
    | PreloadRequest
    | ShedRequest
    | JobRequest
    | DialRequest
    | ConnectRequest
    | ResolveRequest
)
Message = ConfinementReport | PreloadAnswer | Control | Started | Outcome | SocketReset
