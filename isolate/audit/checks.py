"""The questions that are asked of every set-up, whichever way it is written."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping

import attrs

from ..formats.place import Place
from . import host_paths
from .report import Finding, Report, Rule, Severity

# What Docker grants unasked.
_DEFAULT_CAPABILITIES = re.compile(
    "AUDIT_WRITE|CHOWN|DAC_OVERRIDE|FOWNER|FSETID|KILL|MKNOD|NET_BIND_SERVICE|NET_RAW"
    "|SETFCAP|SETGID|SETPCAP|SETUID|SYS_CHROOT"
)
_WORST_CAPABILITIES = {
    "ALL": "do all that root can",
    "BPF": "load programs into the kernel",
    "DAC_READ_SEARCH": "open the host's files by handle",
    "MAC_ADMIN": "change the AppArmor or SELinux policy",
    "MAC_OVERRIDE": "override mandatory access control",
    "SYS_ADMIN": "mount file systems and enter namespaces",
    "SYS_BOOT": "load another kernel",
    "SYS_MODULE": "load kernel modules",
    "SYS_PTRACE": "take over every process that it can see",
    "SYS_RAWIO": "reach hardware and memory directly",
}
_NAMESPACES: dict[str, tuple[Severity, str]] = {
    "PID": ("high", "see and signal the host's processes"),
    "network": ("high", "reach the host's loopback services and abstract sockets"),
    "IPC": ("medium", "reach the host's shared memory"),
    "user": ("medium", "keep its ids on the host, even where the engine remaps them"),
    "UTS": ("low", "see the host's name"),
    "cgroup": ("low", "see the host's cgroup layout"),
}
_WITHOUT_LIMIT = {
    "memory": "use up the host's memory",
    "CPU": "keep every core busy",
    "process": "fill the host's process table",
}
_UNCONFINED_TYPES = ("spc_t", "unconfined_t", "container_runtime_t")
_UNCONFINED_LABELS = ("disable", *(f"type:{name}" for name in _UNCONFINED_TYPES))


def is_unconfined_type(name: str) -> bool:
    """Of SELinux."""
    return name in _UNCONFINED_TYPES


def is_root(user: str) -> bool:
    """`user` is NAME or UID, perhaps with `:GROUP`. The runtime takes a blank for 0."""
    return bool(re.fullmatch(r"root|[+-]?0+|", user.partition(":")[0].strip()))


@attrs.frozen
class Checks:
    """Judges the settings of one subject. A `setting` is spelled as its owner would write it."""

    report: Report
    subject: str

    def found(self, rule: Rule, severity: Severity, place: Place, message: str, fix: str) -> None:
        self.report.add(Finding(rule, severity, self.subject, place, message, fix))

    def undetermined(self, place: Place, message: str, fix: str) -> None:
        """What cannot be judged does not pass."""
        self.found("undetermined", "medium", place, message, fix)

    def root(self, place: Place, message: str, setting: str) -> None:
        self.found("root", "medium", place, message, f"Run as an ordinary user: {setting}.")

    def privileged(self, place: Place, setting: str) -> None:
        message = "Privileged mode gives every capability and device, and lifts seccomp and MAC."
        self.found("privileged", "high", place, message, f"Remove {setting}, and grant only what is needed.")

    def capabilities(self, added: Iterable[tuple[Place, str]], dropped: Iterable[str], setting: str) -> None:
        narrowed = "ALL" in map(_capability, dropped)
        for place, spelled in added:
            name = _capability(spelled)
            usual = _DEFAULT_CAPABILITIES.fullmatch(name)
            if usual and narrowed:
                continue  # To drop all and take back a few of the usual ones is the advice itself.
            power = _WORST_CAPABILITIES.get(name)
            severity: Severity = "high" if power else "low" if usual else "medium"
            message = f"The capability {name} is added" + (f", so the code can {power}." if power else ".")
            fix = f"Remove {name} from {setting}" + (", or drop ALL first." if usual else ".")
            self.found("capability", severity, place, message, fix)

    def engine_socket(self, place: Place, what: str) -> None:
        message = f"{what} Whoever reaches it controls the engine, even through a read-only mount."
        fix = "Remove it. If the API is needed, put a proxy in between that allows only the calls needed."
        self.found("engine-socket", "high", place, message, fix)

    def mount(self, place: Place, source: str, *, local: bool = True) -> bool:
        """Whether `source`, a path of the host, was a finding."""
        for followed, path in enumerate(host_paths.spellings(source, local=local)):
            shown = f"{source}, which leads to {path}," if followed else source
            if host_paths.is_socket(path):
                self.engine_socket(place, f"The engine's socket {shown} is mounted.")
            elif host_paths.holds_socket(path):
                self.engine_socket(place, f"The host's {shown} is mounted, where an engine keeps its socket.")
            elif exposure := host_paths.exposure(path):
                severity, what = exposure
                fix = "Remove it, or mount only the files that are needed, read-only."
                self.found("host-path", severity, place, f"The host's {shown} is mounted: {what}.", fix)
            else:
                continue
            return True
        return False

    def declared_volume(self, place: Place, target: str) -> None:
        """It mounts nothing of the host's by itself, but tells whoever runs the image to."""
        if not (path := host_paths.expected_at(target)):
            return
        start = f"The image declares {target} as a mount point for"
        fix = "Remove it from VOLUME, and do not mount the host's there."
        if host_paths.is_socket(path) or host_paths.holds_socket(path):
            message = f"{start} the engine's socket. Whoever reaches that controls the engine."
            self.found("engine-socket", "medium", place, message, fix)
        elif exposure := host_paths.exposure(path):
            self.found("host-path", "medium", place, f"{start} the host's {path}: {exposure[1]}.", fix)

    def namespace(self, place: Place, kind: str, mode: str, fix: str) -> None:
        if mode.lower() == "host":
            severity, power = _NAMESPACES[kind]
            message = f"The host's {kind} namespace is shared, so the code can {power}."
            self.found("host-namespace", severity, place, message, fix)
        elif mode.startswith(("container:", "ns:")):
            message = f"The {kind} namespace is that of {mode}, which may be the host's."
            self.undetermined(place, message, "Audit its owner too, or stop sharing it.")

    def security_options(
        self,
        options: Iterable[tuple[Place, str]],
        setting: str,
        read_profile: Callable[[Place, str], str | None],
    ) -> None:
        last: dict[str, tuple[Place, str, str]] = {}
        for place, option in options:
            key, value = [*re.split("[=:]", option, maxsplit=1), ""][:2]
            fix = f"Remove `{option}` from {setting}."
            if key in ("seccomp", "apparmor"):
                last[key] = place, value, fix
            elif option == "disable" or (key == "label" and value in _UNCONFINED_LABELS):
                self.without_mac(place, "SELinux", fix)
            elif key == "unmask" or (key, value) == ("systempaths", "unconfined"):
                self.unmasked(place, fix)
        for key, (place, value, fix) in last.items():
            if key == "apparmor":
                if value == "unconfined":
                    self.without_mac(place, "AppArmor", fix)
            elif value == "unconfined":
                self.without_seccomp(place, fix)
            elif value != "builtin" and (profile := read_profile(place, value)) is not None:
                self._seccomp_profile(place, profile)

    def without_seccomp(self, place: Place, fix: str) -> None:
        self.found("seccomp", "high", place, "Seccomp is off, so every syscall is allowed.", fix)

    def without_mac(self, place: Place, module: str, fix: str) -> None:
        self.found("mac", "medium", place, f"{module} does not confine the container.", fix)

    def unmasked(self, place: Place, fix: str) -> None:
        self.found("host-path", "high", place, "The host's parts of /proc and /sys are not masked.", fix)

    def _seccomp_profile(self, place: Place, text: str) -> None:
        try:
            profile = json.loads(text)
        except ValueError:
            profile = None
        action = profile.get("defaultAction") if isinstance(profile, Mapping) else None
        if not isinstance(action, str):
            self.undetermined(place, "The seccomp profile is not JSON with a defaultAction.", "Correct it.")
        elif action in ("SCMP_ACT_ALLOW", "SCMP_ACT_LOG"):
            message = "The seccomp profile allows every syscall that it does not name."
            fix = "Use the engine's default profile, or one whose defaultAction is SCMP_ACT_ERRNO."
            self.found("seccomp", "high", place, message, fix)
        else:
            self.report.note(place, "The seccomp profile denies by default. What it allows was not judged.")

    def no_limit(self, place: Place, kind: str, fix: str, state: str = "is not set") -> None:
        message = f"The {kind} limit {state}, so the code can {_WITHOUT_LIMIT[kind]}."
        self.found("limit", "low", place, message, fix)


def _capability(name: str) -> str:
    return name.strip().upper().removeprefix("CAP_")
