"""`Pool`'s interface over a Ray cluster."""

from .. import _needs_extra

with _needs_extra("ray"):
    import ray as _ray  # noqa: F401

from .lease import RemoteSandbox
from .pool import RayPool

__all__ = ["RayPool", "RemoteSandbox"]
