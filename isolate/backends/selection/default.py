"""The backend for a caller who names none."""

from __future__ import annotations

import functools
from contextlib import ExitStack

from ...errors import BackendUnavailableError, SandboxError, WeakerIsolationWarning
from ...host import caller
from ..base import Backend
from ..process import Process, try_namespaces
from ..support.launcher.client import NamespacesForbidden


def default_backend() -> Backend:
    """`process`, or `landlock` with a warning where the host forbids user namespaces."""
    try:
        forbidden = _why_forbidden()
    except SandboxError:
        return Process()  # a passing fault is no reason for a weaker wall; the start will report it
    if forbidden is None:
        return Process()
    from ..landlock import Landlock

    cause, remedy = forbidden
    try:
        Landlock().check_host()
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"{cause} The landlock backend cannot stand in. {error.cause}",
            f"For process: {remedy} For landlock: {error.remedy}",
        ) from None
    caller.warn(
        f"{cause} So the sandbox runs on the landlock backend, which hides less of the host and has no /tmp "
        "or loopback. To accept that, pass backend='landlock' or set ISOLATE_BACKEND=landlock.",
        WeakerIsolationWarning,
    )
    return Landlock()


@functools.cache
def _why_forbidden() -> tuple[str, str] | None:
    try:
        with ExitStack() as cleanup:
            try_namespaces(cleanup)
    except NamespacesForbidden as error:
        return error.cause, error.remedy
    return None
