"""The policy as a whole."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

import attrs

from ..errors import PolicyError
from . import values
from .limits import Limits
from .mount import Mount, StrPath, check_source
from .network import Network, Secret, check_secrets, network_of, secrets_of

Syscalls = Literal["default", "strict", "debug"]
Storage = Literal["memory", "disk"]
GpuChoice = Literal["all"] | tuple[int, ...]
LAYERS = ("namespaces", "seccomp", "landlock", "cgroup", "mac", "own_kernel", "vm")


def _environment(variables: Mapping[str, str]) -> Mapping[str, str]:
    return values.FrozenMapping(values.environment("env", variables))


def _mounts(given: Iterable[Mount]) -> tuple[Mount, ...]:
    if isinstance(given, Mapping):
        raise PolicyError("mounts: expected a list, such as [Mount('data', '/data')].")
    mounts = values.items("mounts", given)
    targets = set()
    for mount in mounts:
        if not isinstance(mount, Mount):
            parts = mount.split(":") if isinstance(mount, str) else [mount]  # as in a `--mount` flag
            arguments = ", ".join(map(repr, parts))
            raise PolicyError(f"mounts: {mount!r} is not a Mount. Write Mount({arguments}).")
        if mount.target in targets:
            raise PolicyError(f"mounts: two mounts have the target {mount.target}. Give each its own.")
        targets.add(mount.target)
        check_source(mount)
    return mounts


class _Default(str):
    """Tells the default from the same path set on purpose, since only the latter beats an image's own."""


_DEFAULT_WORKDIR = _Default("/workspace")


def has_default_workdir(policy: Policy) -> bool:
    return isinstance(policy.workdir, _Default)


def _workdir(value: StrPath) -> str:
    return value if isinstance(value, _Default) else values.guest_path("workdir", value)


def _limits(value: Limits) -> Limits:
    if not isinstance(value, Limits):
        raise PolicyError(f"limits: {value!r} is not a Limits. Write it like Limits(memory='512MiB').")
    return value


def _storage(value: Storage | None) -> Storage | None:
    return None if value is None else values.choice("storage", value, ("memory", "disk"))


def _syscalls(value: Syscalls) -> Syscalls:
    level: Syscalls = values.choice("syscalls", value, ("default", "strict", "debug"))
    return level


class _Unset(enum.IntEnum):
    """Tells the default from a False set on purpose, since only the latter contradicts `as_built`."""

    FALSE = 0

    def __repr__(self) -> str:
        return "False"


def _root_setting(value: bool | _Unset) -> bool | _Unset:
    return value if isinstance(value, _Unset) else values.flag("allow_root", value)


def _as_built(value: bool) -> bool:
    return values.flag("as_built", value)


def _allow_install(value: bool) -> bool:
    return values.flag("allow_install", value)


def _devices(given: Iterable[StrPath]) -> tuple[str, ...]:
    devices = tuple(
        dict.fromkeys(values.guest_path("devices", item) for item in values.items("devices", given))
    )
    for device in devices:
        if not device.startswith("/dev/") or not (
            Path(device).is_char_device() or Path(device).is_block_device()
        ):
            raise PolicyError(f"devices: {device} is not a device beneath /dev on this host.")
    return devices


def _gpus(given: Literal["all"] | Iterable[int] | None) -> GpuChoice:
    """Whether they exist is left to the host that starts the sandbox."""
    if isinstance(given, str) and given == "all":
        return "all"
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable | None):
        raise PolicyError(f"gpus: cannot read {given!r}. Write 'all', or a list of indices such as [0, 1].")
    indices: tuple[Any, ...] = () if given is None else tuple(given)
    for index in indices:
        if isinstance(index, bool) or not isinstance(index, int) or index < 0:
            raise PolicyError(f"gpus: {index!r} is not an index. Count from 0, as `nvidia-smi -L` does.")
    return tuple(sorted(set(indices)))


def _require(given: Iterable[str]) -> frozenset[str]:
    return frozenset(values.choice("require", layer, LAYERS) for layer in values.items("require", given))


def _label(name: str, value: str | None, pattern: str, example: str) -> str | None:
    if value is not None and not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)):
        raise PolicyError(f"{name}: cannot read {value!r}. Write it like {example}.")
    if value == "unconfined":
        raise PolicyError(f"{name}: 'unconfined' confines nothing. Leave the setting out.")
    return value


def _apparmor(value: str | None) -> str | None:
    # `&` and a leading `:` would ask the kernel for a stack or a namespace of profiles.
    return _label("apparmor", value, r"[\w/][\w/.+@*{},-]{0,1000}", "'isolate', a loaded profile's name")


def _selinux(value: str | None) -> str | None:
    pattern = r"[\w.-]{1,255}|[\w.-]{1,255}(:[\w.-]{1,255}){2}(:[\w.,:-]{1,2000})?"
    return _label("selinux", value, pattern, "'isolate_t', or 'system_u:system_r:isolate_t:s0'")


@values.names_unknown_keywords
@attrs.frozen(kw_only=True, repr=False)
class Policy:
    """What a sandbox may reach and use.

    Attributes:
        mounts: The host paths that it sees.
        workdir: Where code starts, and what relative paths are relative to. It may be a mount.
        env: Variables to add to a small fixed set. None of the caller's own enter.
        network: What it may connect to, besides its own loopback.
        secrets: Credentials that its requests carry, and that it cannot read.
        limits: Its resource limits.
        storage: Where its own files are kept. By default in memory, unless `limits.disk` is set larger.
        syscalls: "strict" also forbids new processes and network sockets. "debug" allows debuggers.
        allow_root: Whether commands may name another `user`, root included.
        as_built: Run the image as an engine would, with its owners, set-id programs, `USER` and `WORKDIR`.
            It implies `allow_root`.
        allow_install: Whether `%pip install` in a cell may `install()` packages from the caller's index.
        devices: Host devices to pass in.
        gpus: NVIDIA GPUs to pass in, with the driver's libraries and tools: "all", or a list of indices.
        apparmor: A loaded AppArmor profile to run under.
        selinux: An SELinux type, or a whole context, to run under.
        require: Layers without which the start fails, such as {"cgroup", "landlock"}.
    """

    mounts: tuple[Mount, ...] = attrs.field(default=(), converter=_mounts)
    workdir: str = attrs.field(default=_DEFAULT_WORKDIR, converter=_workdir)
    env: Mapping[str, str] = attrs.field(factory=dict, converter=_environment)
    network: Network = attrs.field(default=None, converter=network_of)
    secrets: tuple[Secret, ...] = attrs.field(default=(), converter=secrets_of)
    limits: Limits = attrs.field(factory=Limits, converter=_limits)
    storage: Storage | None = attrs.field(default=None, converter=_storage)
    syscalls: Syscalls = attrs.field(default="default", converter=_syscalls)
    # As it was given, so that `attrs.evolve` does not carry over what `as_built` only implied.
    _allow_root: bool | _Unset = attrs.field(default=_Unset.FALSE, converter=_root_setting)
    as_built: bool = attrs.field(default=False, converter=_as_built)
    allow_install: bool = attrs.field(default=False, converter=_allow_install)
    devices: tuple[str, ...] = attrs.field(default=(), converter=_devices)
    gpus: GpuChoice = attrs.field(default=(), converter=_gpus)
    apparmor: str | None = attrs.field(default=None, converter=_apparmor)
    selinux: str | None = attrs.field(default=None, converter=_selinux)
    require: frozenset[str] = attrs.field(default=(), converter=_require)

    def __attrs_post_init__(self) -> None:
        if self.as_built and self._allow_root is False:
            raise PolicyError(
                "as_built: an image that runs as it was built has root, which allow_root=False forbids. "
                "Leave one of the two out."
            )
        check_secrets(self.secrets, self.network, self.env)
        if self.apparmor and self.selinux:
            raise PolicyError("apparmor, selinux: a kernel runs only one of the two. Set the host's.")

    def __repr__(self) -> str:
        names = (field.name.lstrip("_") for field in attrs.fields(Policy))
        settings = (f"{name}={getattr(self, name)!r}" for name in names)
        return f"Policy({', '.join(settings)})"

    @property
    def allow_root(self) -> bool:
        """Whether commands may name another `user`, root included. `as_built` implies it."""
        return bool(self._allow_root or self.as_built)

    @classmethod
    def from_file(cls, path: StrPath) -> Policy:
        """Read a TOML or JSON file. A relative mount source is relative to the file."""
        from .file import read_fields

        try:
            fields: dict[str, Any] = read_fields(Path(path))
            values.check_keys("policy", fields, cls, in_file=True)
            return cls(**fields)
        except PolicyError as error:
            raise PolicyError(f"{os.fspath(path)}: {error}") from None


class PolicyFields(TypedDict, total=False):
    """The keywords of `Sandbox` that override its policy."""

    mounts: Iterable[Mount]
    workdir: StrPath
    env: Mapping[str, str]
    network: Network | None
    secrets: Iterable[Secret]
    limits: Limits
    storage: Storage | None
    syscalls: Syscalls
    allow_root: bool
    as_built: bool
    allow_install: bool
    devices: Iterable[StrPath]
    gpus: Literal["all"] | Iterable[int] | None
    apparmor: str | None
    selinux: str | None
    require: Iterable[str]
