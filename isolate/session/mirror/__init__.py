"""Keeps "ro" and "rw" mounts up to date on a backend that can only give the guest copies of them.

Every granted `Bind` of the layout is a pair of trees, without the mounts beneath it. Excluded and read-only
paths are such mounts, so they belong to no writable pair, whatever the guest says.
"""

from .mirror import Mirror
from .pair import SyncState

__all__ = ["Mirror", "SyncState"]
