"""Why a launch failed: from the kernel's error to a cause and a remedy."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ....errors import BackendUnavailableError, SandboxError, UnsupportedError, printable, shortage
from ....linux import idmap
from ....linux.procfs import HostProcess
from ....shared import libc
from . import records
from .client import NamespacesForbidden, no_namespaces
from .orders import unreachable_mount

# A seccomp profile or a security module, user.max_user_namespaces, and a kernel built without them.
_FORBIDDEN = (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.EINVAL, errno.ENOSYS)
_CAP_SYS_ADMIN = 21


@contextmanager
def explaining_failures(explain: Callable[[OSError], SandboxError] | None = None) -> Iterator[None]:
    """Around the whole of a backend's launch: turn what the host refused into a cause and a remedy."""
    try:
        yield
    except (EOFError, ConnectionError, TimeoutError) as error:
        raise BackendUnavailableError(
            f"The sandbox's first process or its fork server died or hung while starting ({error!r}).",
            "Check that the host has memory to spare and that limits.memory is not tiny, then try again.",
        ) from None
    except OSError as error:
        raise (explain or _explain)(error) from None


def cause_of(error: OSError) -> str:
    return printable(records.failure_of(error)["message"])


def _explain(error: OSError) -> SandboxError:
    cause, step = cause_of(error), libc.step_of(error)
    # The kernel also says ENOSPC when it is out of namespaces, but our own calls name what they were doing.
    if error.errno in (errno.ENOSPC, errno.EDQUOT) and cause.startswith(os.strerror(error.errno)):
        return BackendUnavailableError(
            f"There is no room for the sandbox's first files: {cause}.",
            "If limits.disk is very small, raise it. Otherwise free some space in the cache, or set "
            "ISOLATE_CACHE to a directory on another disk.",
        )
    if step == "mount overlay":
        return UnsupportedError(
            f"image: cannot {cause}. It takes the overlay file system, and an image on a file system that "
            "can lie beneath one. Load the module `overlay`, or move ISOLATE_CACHE to a local disk."
        )
    if step == "reach path" and error.errno != errno.EMFILE:
        return unreachable_mount(cause)
    if error.errno == errno.EPERM and idmap.is_privileged() and not _has_sys_admin():
        return NamespacesForbidden(
            f"This root lacks CAP_SYS_ADMIN, without which it cannot set up the sandbox's mounts and user "
            f"namespace: {cause}.",
            "Grant it, or run as an ordinary user, who needs no capability on a host that allows user "
            "namespaces (Docker's default profile does not). backend='landlock' needs neither.",
        )
    return shortage(error, cause) or no_namespaces(cause, forbidden=error.errno in _FORBIDDEN)


def _has_sys_admin() -> bool:
    with ExitStack() as cleanup:
        return bool(HostProcess(os.getpid(), cleanup).status().capabilities >> _CAP_SYS_ADMIN & 1)
