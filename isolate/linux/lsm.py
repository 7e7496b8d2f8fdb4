"""What the host's kernel says of AppArmor and SELinux."""

from __future__ import annotations

import os
from pathlib import Path

_APPARMOR_ENABLED = Path("/sys/module/apparmor/parameters/enabled")
_SELINUX = Path("/sys/fs/selinux")
_PERMISSIVE_DOMAIN = 1
# The distributions' policies let these do anything.
_FREE_TYPES = ("kernel_t", "init_t", "initrc_t", "spc_t", "container_runtime_t")


def _says(path: Path, word: str) -> bool:
    try:
        return path.read_text().strip() == word
    except OSError:
        return False


def has_apparmor() -> bool:
    return _says(_APPARMOR_ENABLED, "Y")


def selinux_enforces() -> bool:
    return _says(_SELINUX / "enforce", "1")


def profiles(label: str) -> list[str]:
    """The names in an AppArmor label, such as "a//&b (enforce)"."""
    return label.rsplit(" (", 1)[0].split("//&")


def selinux_type(context: str) -> str:
    return context.split(":")[2] if context.count(":") >= 2 else ""


def is_confining(label: str | None) -> bool:
    """AppArmor appends a profile's mode. An SELinux context confines only while its type is enforced."""
    if not label or label.endswith(")"):
        return (label or "").endswith(("(enforce)", "(kill)"))
    kind = selinux_type(label)
    if not kind or "unconfined" in kind or kind in _FREE_TYPES:
        return False
    return selinux_enforces() and not _may_be_permissive(label)


def _may_be_permissive(context: str) -> bool:
    """One type can be permissive on an enforcing host. Only the flags of an access decision tell."""
    try:
        question = f"{context} {context} {int((_SELINUX / 'class/process/index').read_text())}"
        with open(_SELINUX / "access", "r+b", buffering=0) as file:
            file.write(question.encode())
            return bool(int(os.read(file.fileno(), 256).split()[5], 16) & _PERMISSIVE_DOMAIN)
    except OSError:
        return True
