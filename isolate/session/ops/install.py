"""`install`: Python packages, fetched by the host."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ...policy import values
from ..drivers.steps import Op
from ..session import Session


def _to_stderr(line: str) -> None:
    print(line, end="", file=sys.stderr, flush=True)


def install(
    session: Session,
    *requirements: str,
    on_progress: Callable[[str], object] | None = _to_stderr,
    timeout: float | None = 600,
) -> Op[dict[str, str]]:
    """Install Python packages, whatever the sandbox's own network, and return the versions that were added.

    The host fetches wheels under the caller's pip settings, and runs none of their code. After an
    `InstallError`, nothing has changed.

    Args:
        requirements: Such as "rich>=13". An option, a path or a URL is a `PolicyError`.
        on_progress: Called with each line of progress. By default they go to stderr.
        timeout: Seconds for resolving and downloading.
    """
    seconds = values.or_none(values.seconds, "timeout", timeout)
    if on_progress is not None and not callable(on_progress):
        raise TypeError("on_progress must be a function that takes text, such as sys.stdout.write, or None")
    if not requirements:
        return {}
    from ..installs import installing, resolver

    wanted = list(map(resolver.checked, requirements))
    running = yield from session.running()
    yield from session.installing.acquire()
    try:
        return (yield from installing.install(running, wanted, on_progress, seconds))
    finally:
        session.installs += 1
        session.installing.release()
