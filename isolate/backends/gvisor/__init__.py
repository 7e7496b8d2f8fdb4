"""The `gvisor` backend: gVisor's user-space kernel, run by `runsc` with no engine and no root."""

from .backend import Gvisor

__all__ = ["Gvisor"]
