"""The initramfs: BusyBox, the modules, and under /seed the first files of the real root."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from .plan import Plan

_GUEST = Path(__file__).with_name("guest")

# What the programs in /usr need of the host's /etc. Its accounts and secrets stay out.
_FROM_ETC = (
    *("alternatives", "apparmor", "apparmor.d", "debian_version", "ld.so.cache", "ld.so.conf"),
    *("ld.so.conf.d", "login.defs", "mime.types", "os-release", "protocols", "python3*", "services"),
    *("containers/policy.json", "ssl/certs/ca-certificates.crt"),
)


class Archive:
    """A cpio archive in the "newc" format, with everything owned by root."""

    def __init__(self) -> None:
        self._entries: dict[PurePosixPath, tuple[int, bytes]] = {}

    def add(self, name: str, data: bytes | str, mode: int = stat.S_IFREG | 0o644) -> None:
        path = PurePosixPath(name)
        for parent in reversed(path.parents[:-1]):
            self._entries.setdefault(parent, (stat.S_IFDIR | 0o755, b""))
        self._entries[path] = (mode, os.fsencode(data))

    def link(self, name: str, target: Path) -> None:
        self.add(name, str(target), stat.S_IFLNK | 0o777)

    def copy(self, name: str, source: Path) -> None:
        """Copy a tree, but for what the runner may not read."""
        if source.is_symlink():
            self.link(name, source.readlink())
        elif os.access(source, os.R_OK) and source.is_dir():
            for child in source.iterdir():
                self.copy(f"{name}/{child.name}", child)
        elif os.access(source, os.R_OK) and source.is_file():
            self.add(name, source.read_bytes())

    def to_bytes(self) -> bytes:
        out = bytearray()
        entries = [*self._entries.items(), (PurePosixPath("TRAILER!!!"), (0, b""))]
        for inode, (path, (mode, data)) in enumerate(entries, 1):
            name = os.fsencode(path) + b"\0"
            fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name), 0)
            for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + name, data):
                out += part + bytes(-len(part) % 4)
        return bytes(out)


def build(plan: Plan, busybox: Path, modules: Mapping[str, bytes], end_marker: str) -> bytes:
    archive = Archive()
    executable = stat.S_IFREG | 0o755
    archive.add("init", (_GUEST / "init").read_bytes(), executable)
    archive.add("seed/lab/busybox", busybox.read_bytes(), executable)
    archive.add("seed/lab/session", (_GUEST / "session").read_bytes(), executable)
    archive.add("seed/lab/settings", _settings(plan, end_marker))
    for number, (name, data) in enumerate(modules.items()):
        archive.add(f"modules/{number:03}-{name}.ko", data)
    for pattern in _FROM_ETC:
        for path in Path("/etc").glob(pattern):
            archive.copy(f"seed{path}", path)
    for name, text in _made_up_etc(plan).items():
        archive.add(f"seed/etc/{name}", text)
    for path, target in plan.links.items():
        archive.link(f"seed{path}", target)
    return archive.to_bytes()


def _settings(plan: Plan, end_marker: str) -> str:
    """Write the plan for the guest's scripts. A list becomes a function that appends it to a command."""
    variables = {
        "uid": plan.uid if plan.as_user else 0,
        "user_uid": plan.uid,
        "delegate": int(plan.delegate),
        "systemd": int(plan.systemd),
        "network": int(plan.has_network),
        "cwd": plan.cwd,
        "end_marker": end_marker,
    }
    lists = {
        "with_shares": [str(path) for path in plan.shares],
        "with_command": [*(f"{name}={value}" for name, value in plan.env.items()), *plan.command],
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
    lines += [f'{name}() {{ "$@" {shlex.join(words)}; }}' for name, words in lists.items()]
    return "\n".join(lines) + "\n"


def _made_up_etc(plan: Plan) -> dict[str, str]:
    subordinate = f"lab:{max(100_000, plan.uid + 1)}:65536\n"
    files = {
        "passwd": (
            "root:x:0:0::/root:/bin/sh\n"
            "messagebus:x:101:101::/nonexistent:/bin/false\n"
            f"lab:x:{plan.uid}:{plan.uid}::/home/lab:/bin/sh\n"
            "nobody:x:65534:65534::/nonexistent:/bin/false\n"
        ),
        "group": f"root:x:0:\ntty:x:5:\nmessagebus:x:101:\nlab:x:{plan.uid}:\nnogroup:x:65534:\n",
        "subuid": subordinate,
        "subgid": subordinate,
        "hostname": "lab\n",
        "hosts": "127.0.0.1 localhost lab\n::1 localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }
    if plan.systemd:
        units = "dbus.service" + (f" user@{plan.uid}.service" if plan.as_user else "")
        files["machine-id"] = f"{os.urandom(16).hex()}\n"
        files["pam.d/systemd-user"] = "account required pam_permit.so\nsession required pam_systemd.so\n"
        files["systemd/system/default.target"] = "[Unit]\nRequires=lab.service\nAllowIsolate=yes\n"
        files["systemd/system/lab.service"] = (
            f"[Unit]\nRequires={units}\nAfter={units}\n"
            "FailureAction=poweroff-immediate\n"
            "[Service]\nExecStart=/lab/session\nStandardOutput=tty\nIgnoreSIGPIPE=no\nOOMPolicy=continue\n"
        )
    return files
