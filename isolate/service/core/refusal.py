"""What the service will not do. Each has the HTTP status that says so."""

from __future__ import annotations

from ...errors import PolicyError, SandboxError


class Refusal(SandboxError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Widening(PolicyError):
    """A client asked for more than its named policy gives."""

    status = 403


class NameTaken(PolicyError):
    """The name belongs to a sandbox with other arguments."""

    status = 409
