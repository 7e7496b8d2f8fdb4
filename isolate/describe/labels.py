"""`apparmor=` and `selinux=` are refused unless the host's kernel shows them to be enforced."""

from __future__ import annotations

import errno
import os

from ..backends.base import Backend
from ..errors import UnsupportedError, printable
from ..linux import lsm
from ..policy import Policy

_LOAD = "Load it; for the one that comes with isolate, run `isolate mac install {}` as root."
_AGENT_REFUSALS = {
    ("apparmor", errno.ENOENT): f"no such profile is loaded. {_LOAD.format('apparmor')}",
    (
        "selinux",
        errno.EINVAL,
    ): f"the loaded policy lacks it, for the caller's role. {_LOAD.format('selinux')}",
}
_NOT_ALLOWED = {
    "apparmor": "Give the profile that confines the caller or the engine a `change_profile` rule for it.",
    "selinux": "Allow the caller's or the engine's type `setcurrent`, and `dyntransition` to it.",
}
_NOT_ENFORCED = {
    "apparmor": "Load the profile without the flag `complain`, or run `aa-enforce` on it.",
    "selinux": "Name a confined type that is not permissive (`semanage permissive -d TYPE`), and let the "
    "caller ask the kernel about it (`compute_av`).",
}


def _wanted(policy: Policy) -> tuple[str, str | None]:
    return ("apparmor", policy.apparmor) if policy.apparmor else ("selinux", policy.selinux)


def check_possible(policy: Policy, backend: Backend) -> None:
    """Before the launch."""
    field, name = _wanted(policy)
    if name and not getattr(backend, "takes_label", False):
        raise UnsupportedError(
            f"{field}: the {backend.name} backend cannot run code under a label. Use backend='process' "
            "or backend='container'."
        )
    if policy.apparmor and not lsm.has_apparmor():
        raise UnsupportedError(
            "apparmor: this kernel does not run AppArmor. Boot with `apparmor` in its lsm= list, or leave "
            "the setting out."
        )
    if policy.selinux and not lsm.selinux_enforces():
        raise UnsupportedError(
            "selinux: SELinux is off or permissive on this host. Boot with it and a policy, and run "
            "`setenforce 1`, or leave the setting out."
        )


def check_applied(policy: Policy, label: str | None, refusal: int) -> None:
    """`label` is the agent's, read on the host. `refusal` is the agent's word, and only picks the remedy."""
    field, name = _wanted(policy)
    if label is None:
        raise UnsupportedError(
            f"{field}: the host cannot see the sandbox's processes, so it cannot check their label. Use an "
            "engine on this machine, or backend='process'."
        )
    shown = printable(label)
    if name not in (lsm.profiles(label) if policy.apparmor else (label, lsm.selinux_type(label))):
        answer = f" ({os.strerror(refusal)})" if refusal in errno.errorcode else ""
        otherwise = f"the sandbox stayed {shown!r}{answer}. {_NOT_ALLOWED[field]}"
        raise UnsupportedError(
            f"{field}: cannot change to {name!r}: {_AGENT_REFUSALS.get((field, refusal), otherwise)}"
        )
    if not lsm.is_confining(label):
        raise UnsupportedError(f"{field}: the kernel does not enforce {shown!r}. {_NOT_ENFORCED[field]}")
