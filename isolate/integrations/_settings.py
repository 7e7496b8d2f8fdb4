"""What the adapters share about a sandbox's settings."""

from __future__ import annotations

import os

from .. import Policy, PolicyFields


class Settings(PolicyFields, total=False):
    """The keywords of `Sandbox`, for an adapter that makes its own and runs only commands in them."""

    policy: Policy | None
    image: str | os.PathLike[str] | None


def seconds(policy: Policy, timeout: float | None) -> float | None:
    """A framework passes None when nobody named a timeout, which here would lift the policy's."""
    return policy.limits.timeout if timeout is None else timeout
