"""`Pool`'s interface over a Ray cluster."""

from ...errors import needs_extra

with needs_extra("ray"):
    import ray as _ray  # noqa: F401

from .lease import RemoteSandbox
from .pool import RayPool

__all__ = ["RayPool", "RemoteSandbox"]
