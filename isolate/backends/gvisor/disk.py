"""Files on disk: gVisor's own tmpfs, with its own quota, backed by an image rather than by memory.

Imports are inside the functions, which a sandbox with its files in memory never calls.
"""

from __future__ import annotations

from contextlib import ExitStack

from ...plan import Plan
from ...plan.layout import AnyMount, Bind, Mask
from ..base import Guest
from .runsc import Runsc

SOURCE = "/disk"


def checked(plan: Plan, runsc: Runsc) -> Plan:
    from ..support.disk import fallback, place

    fallback.refuse_io_limits(
        plan,
        "gVisor writes through a mapping and ignores fsync, so no write would wait for its turn",
        "Use backend='process' or backend='firecracker'.",
    )
    if runsc.is_old:
        cause = "this runsc is too old to keep files on disk"
        return fallback.in_memory_instead(plan, cause, "Run `isolate setup gvisor`.")
    return place.checked(plan)


def make_image(plan: Plan, until_launched: ExitStack) -> str:
    from ..support.disk import image

    return image.make(plan.id, until_launched)


def mount_hint(options: list[str]) -> dict[str, str]:
    """These turn a bind of `SOURCE` into such a tmpfs, as for an emptyDir in Kubernetes."""
    hint = {"source": SOURCE, "type": "tmpfs", "share": "container", "options": ",".join(options)}
    return {f"dev.gvisor.spec.mount.storage.{key}": value for key, value in hint.items()}


def runtime_parts(id: str, image: str) -> list[AnyMount]:
    """runsc opens the image by this name. The rest is read-only, so a release with another name fails."""
    return [Mask(SOURCE), Bind(f"{SOURCE}/.gvisor.filestore.{id}", image, is_directory=False, writable=True)]


def hold(guest: Guest, path: str) -> None:
    from ..support.disk import image

    guest.mechanisms = {**guest.mechanisms, "disk": "gVisor"}
    guest.disk_fault = image.fault_of(path)
