"""Control groups: the kernel's own limits on a sandbox's memory, processes and CPU time."""

from .group import Cgroup
from .parent import CgroupParent

__all__ = ["Cgroup", "CgroupParent"]
