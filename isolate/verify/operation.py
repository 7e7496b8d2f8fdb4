"""The operation `verify`. Its probes start sandboxes of their own, so it stands above the session."""

from __future__ import annotations

import sys

from ..errors import UnsupportedError
from ..session.drivers.steps import Op, offload
from ..session.session import Session
from .verification import Verification


def verify(session: Session) -> Op[Verification]:
    """Check that the walls hold, with harmless probes that aim only at canaries made for the purpose.

    The sandbox's files and variables are left as they are. Limits are tried on twins with small ones.
    """
    if sys.platform != "linux":
        raise UnsupportedError("verify: its canaries need a Linux caller. Run it on the engine's host.")
    from . import verify

    return (yield from offload(lambda: verify.verify(session)))
