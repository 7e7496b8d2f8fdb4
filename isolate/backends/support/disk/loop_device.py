"""A root caller's disk: an ext4 that only the host's own kernel writes, since the sandbox gets no device."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack

import attrs

from ....linux import idmap, loop
from ....plan import Plan
from ...base import Guest
from . import image

MECHANISM = "loop device"

# As in a container, which may lack the device nodes, the right to use them, or ext4.
_NOT_HERE = (errno.ENOENT, errno.EPERM, errno.EACCES, errno.ENODEV, errno.ENXIO)


@attrs.frozen
class LoopDevice:
    """`tree` is a detached mount."""

    image: str
    tree: int

    @classmethod
    def make(
        cls, plan: Plan, owner: tuple[int, int], cleanup: ExitStack, *, is_synchronous: bool
    ) -> LoopDevice | None:
        """None where the caller cannot have one."""
        if not (idmap.is_privileged() and os.path.exists(loop.CONTROL) and image.mke2fs()):
            return None
        with ExitStack() as on_failure, ExitStack() as until_mounted:
            path = image.make_ext4(plan, until_mounted)
            try:
                device = loop.attach(path, until_mounted)
                tree = loop.mount_ext4(device, [*image.MOUNT_OPTIONS, *["sync"] * is_synchronous], on_failure)
            except OSError as error:
                if error.errno in _NOT_HERE:
                    return None
                raise
            os.chown(".", *owner, dir_fd=tree)
            cleanup.callback(loop.await_detached, device, path)
            cleanup.push(on_failure.pop_all())
        return cls(path, tree)

    def hold(self, guest: Guest) -> None:
        guest.mechanisms = {**guest.mechanisms, "disk": MECHANISM}
        guest.disk_fault = image.fault_of(self.image)
