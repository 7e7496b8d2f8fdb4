"""A container, as its engine describes it. Nothing is run in it."""

from __future__ import annotations

import io
import re
import tarfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ..formats.place import Place, UnreadableError
from ..host.engine import Engine, connect
from .checks import Checks, is_root
from .report import Report

_NAMESPACES = (
    ("PID", "PidMode", "--pid"),
    ("network", "NetworkMode", "--network"),
    ("IPC", "IpcMode", "--ipc"),
    ("user", "UsernsMode", "--userns"),
    ("UTS", "UTSMode", "--uts"),
    ("cgroup", "CgroupnsMode", "--cgroupns"),
)
# Each with the fields that can hold it, the engine's word for being able to enforce it, and a flag.
_LIMITS = (
    ("memory", ("Memory",), "MemoryLimit", "--memory 512m"),
    ("CPU", ("NanoCpus", "CpuQuota", "CpusetCpus"), "CpuCfsQuota", "--cpus 1"),
    ("process", ("PidsLimit",), "PidsLimit", "--pids-limit 256"),
)
_LARGEST_PASSWD = 2**20


def audit(name: str) -> Report:
    with ExitStack() as cleanup:
        engine = connect(cleanup)
        with engine.trying_to(f"describe {name}"):
            details = _inspect(engine, name)
            name = details["Name"].removeprefix("/")
            checks = Checks(Report("container", f"container {name}"), f"container {name}")
            _check_user(checks, engine, details)
            _check_privileges(checks, details["HostConfig"])
            _check_mounts(checks, engine, details)
            _check_profiles(checks, engine, details)
            _check_limits(checks, engine, details["HostConfig"])
            _note_context(checks.report, engine, details)
    return checks.report


def _host_config(field: str) -> Place:
    return Place(field=f"HostConfig.{field}")


def _inspect(engine: Engine, name: str) -> Mapping[str, Any]:
    from docker.errors import NotFound

    try:
        return dict(engine.api.inspect_container(name))
    except NotFound:
        problem = f"There is no such file, and the engine at {engine.url} has no such container."
        raise UnreadableError(name, f"{problem} See `{engine.kind} ps -a`.") from None


def _check_user(checks: Checks, engine: Engine, details: Mapping[str, Any]) -> None:
    place, user = Place(field="Config.User"), (details["Config"].get("User") or "").partition(":")[0]
    uid = user if is_root(user) or user.isdigit() else _look_up(engine, details["Id"], user)
    if uid is None:
        message = f"The container's /etc/passwd does not give the id of {user!r}."
        checks.undetermined(place, message, "Give the user as a number: `--user 10001`.")
    elif is_root(uid):
        who = "root" if uid == user else f"{user!r}, whose id is 0"
        outside = " On the host that is the account which runs the engine." if engine.rootless else ""
        checks.root(place, f"The code runs as {who}.{outside}", "`--user 10001`")


def _look_up(engine: Engine, container: str, user: str) -> str | None:
    from docker.errors import NotFound

    try:
        chunks, _ = engine.api.get_archive(container, "/etc/passwd", chunk_size=2**16)
    except NotFound:
        return None
    data = b""
    for chunk in chunks:
        data += chunk
        if len(data) > _LARGEST_PASSWD:
            return None
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            member = archive.next()
            file = archive.extractfile(member) if member and member.isreg() else None
            text = file.read(_LARGEST_PASSWD).decode(errors="replace") if file else ""
    except tarfile.TarError:
        return None
    entry = re.search(rf"^{re.escape(user)}:[^:\n]*:([0-9]+):", text, re.MULTILINE)
    return entry[1] if entry else None


def _check_privileges(checks: Checks, config: Mapping[str, Any]) -> None:
    if config.get("Privileged"):
        checks.privileged(_host_config("Privileged"), "`--privileged`")
    added = [(_host_config("CapAdd"), name) for name in config.get("CapAdd") or ()]
    checks.capabilities(added, config.get("CapDrop") or (), "`--cap-add`")
    for kind, field, flag in _NAMESPACES:
        # On cgroup v1 Docker shares this one unasked.
        fix = f"Use `{flag} private`." if kind == "cgroup" else f"Remove `{flag} host`."
        checks.namespace(_host_config(field), kind, config.get(field) or "", fix)


def _check_mounts(checks: Checks, engine: Engine, details: Mapping[str, Any]) -> None:
    local = engine.url.startswith("unix:")
    for mount in details.get("Mounts") or ():
        place, source = Place(field=f"Mounts[{mount['Destination']}]"), mount.get("Source")
        if mount.get("Type") == "volume":
            # A named volume can be a bind mount by another name.
            source = (engine.api.inspect_volume(mount["Name"]).get("Options") or {}).get("device")
        if source and f"unix://{source}" == engine.url:
            checks.engine_socket(place, f"The engine's socket {source} is mounted.")
        elif source:
            checks.mount(place, source, local=local)
    for device in details["HostConfig"].get("Devices") or ():
        checks.mount(_host_config("Devices"), device["PathOnHost"], local=local)


def _check_profiles(checks: Checks, engine: Engine, details: Mapping[str, Any]) -> None:
    def read_profile(place: Place, value: str) -> str | None:
        if value.lstrip().startswith("{"):
            return value
        message = f"The engine gives only the path of the seccomp profile, {value}."
        checks.undetermined(
            place, message, "Check that its defaultAction denies, or use the default profile."
        )
        return None

    config = details["HostConfig"]
    options = config.get("SecurityOpt") or ()
    if config.get("Privileged"):
        options = [option for option in options if option != "label=disable"]  # Docker adds it itself.
    elif config.get("MaskedPaths") == []:
        checks.unmasked(_host_config("MaskedPaths"), "Remove `systempaths=unconfined` from `--security-opt`.")
    place = _host_config("SecurityOpt")
    checks.security_options([(place, option) for option in options], "`--security-opt`", read_profile)

    place, offered = Place(field="Engine.SecurityOptions"), " ".join(engine.info.get("SecurityOptions") or ())
    has_own = any(option.startswith("seccomp") for option in options)
    if "name=seccomp" not in offered or ("name=seccomp,profile=unconfined" in offered and not has_own):
        fix = "Use an engine that has seccomp, with its default profile."
        checks.found("seccomp", "high", place, "The engine applies no seccomp profile.", fix)
    if "name=apparmor" not in offered and "name=selinux" not in offered:
        fix = "Enable one of them on the host and in the engine. Rootless engines cannot use AppArmor."
        checks.found("mac", "low", place, "The engine applies neither AppArmor nor SELinux.", fix)


def _check_limits(checks: Checks, engine: Engine, config: Mapping[str, Any]) -> None:
    # Rootless Podman claims every limit on cgroup v1, and Docker records limits that it does not apply.
    without_cgroups = engine.info.get("CgroupDriver") == "none" or (
        engine.rootless and engine.info.get("CgroupVersion") == "1"
    )
    for kind, fields, ability, flag in _LIMITS:
        enforced = not without_cgroups and engine.info.get(ability) is not False
        fix = (
            f"Use `{flag}`." if enforced else f"Give the engine cgroup v2 with delegation, and use `{flag}`."
        )
        field = next((field for field in fields if config.get(field) not in (None, "", 0, -1)), None)
        if field is None:
            checks.no_limit(_host_config(fields[0]), kind, fix)
        elif not enforced:
            checks.no_limit(_host_config(field), kind, fix, "is set, but the engine cannot enforce it")


def _note_context(report: Report, engine: Engine, details: Mapping[str, Any]) -> None:
    if not details["State"].get("Running"):
        report.note(Place(field="State.Running"), "The container is not running. These are its settings.")
    if engine.kind == "podman":
        message = "Podman's Docker API may leave out the user and cgroup namespaces, and devices."
        report.note(Place(field="HostConfig"), message)
