"""The `firecracker` backend: a microVM with a kernel of its own, and the VMM itself confined.

    cache:   kernel, modules, disks ──► jail ──► Firecracker ──► initramfs ──► init ──► agent
                                                     └───────────── vsock ────────────────┘

`init` runs in the guest; the other modules run in the caller.
"""

from .backend import Firecracker

__all__ = ["Firecracker"]
