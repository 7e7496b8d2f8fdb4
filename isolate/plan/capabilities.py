"""What the guest agent keeps for the sandbox's root, in the sandbox's own user namespace or kernel."""

from __future__ import annotations

from ..policy import Policy
from ..shared.constants import ROOT_CAPABILITIES

# Never SYS_PTRACE: it would open the agent, though that is not dumpable.
_CHROOT, _SETFCAP = {"SYS_CHROOT": 18}, {"SETFCAP": 31}
NAMES = {bit: f"CAP_{name}" for name, bit in (ROOT_CAPABILITIES | _CHROOT | _SETFCAP).items()}


def kept_capabilities(policy: Policy) -> int:
    """As a mask."""
    if not policy.allow_root:
        return 0
    kept = ROOT_CAPABILITIES | (_CHROOT if policy.syscalls == "debug" or policy.as_built else {})
    # In a root caller's "rw" mount, a file's capabilities would count on the host.
    if policy.as_built and all(mount.mode != "rw" for mount in policy.mounts):
        kept |= _SETFCAP
    return sum(1 << bit for bit in kept.values())
