"""Changing into an AppArmor profile or an SELinux context. The host reads the outcome back."""

from __future__ import annotations

from ..shared import libc, processes

APPARMOR = "/proc/self/attr/apparmor/current"
_SELINUX = "/proc/self/attr/current"

# The errno with which the kernel refused, by which the host chooses a remedy.
refusal = 0


def enter(apparmor: str | None, selinux: str | None) -> None:
    global refusal
    try:
        if apparmor:
            # A profile that confines the caller stays, with this one on top.
            is_free = processes.read(APPARMOR).strip().endswith((b"unconfined", b"(unconfined)"))
            libc.write_setting(APPARMOR, f"{'changeprofile' if is_free else 'stack'} {apparmor}")
        if selinux:
            libc.write_setting(_SELINUX, selinux if ":" in selinux else _with_type(selinux))
    except OSError as error:
        refusal = error.errno or 0


def _with_type(name: str) -> str:
    parts = processes.read(_SELINUX).decode().strip("\0\n").split(":", 3)
    return ":".join([*parts[:2], name, *parts[3:]])
