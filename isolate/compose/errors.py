"""How a stack fails."""

from __future__ import annotations

from ..errors import PolicyError, SandboxError


class ComposeError(SandboxError):
    """A Compose file is malformed or refused, or a service did not come up. Nothing is left running."""


class RefusedError(ComposeError, PolicyError):
    """The file is at fault, and nothing was started."""
