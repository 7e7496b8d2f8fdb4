"""What the guest agent keeps for the sandbox's root, in the sandbox's own user namespace or kernel."""

from __future__ import annotations

from ..policy import Policy
from ..shared.constants import ROOT_CAPABILITIES

# Never SYS_PTRACE: it would open the agent, though that is not dumpable.
_FOR_DEBUGGING = {"SYS_CHROOT": 18}
NAMES = {bit: f"CAP_{name}" for name, bit in (ROOT_CAPABILITIES | _FOR_DEBUGGING).items()}


def kept_capabilities(policy: Policy) -> int:
    """As a mask."""
    if not policy.allow_root:
        return 0
    kept = ROOT_CAPABILITIES | (_FOR_DEBUGGING if policy.syscalls == "debug" else {})
    return sum(1 << bit for bit in kept.values())
