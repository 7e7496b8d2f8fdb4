"""A private API service for a Podman that has none running."""

from __future__ import annotations

import os
import socket
import tempfile
import time
from contextlib import ExitStack

from ...errors import BackendUnavailableError, printable
from .. import leftovers, lifeline

_START_SECONDS = 30


def serve(program: str, cleanup: ExitStack) -> str:
    """Serve the caller's own Podman storage until `cleanup` closes or the caller dies. Returns the URL."""
    # Not in the cache or TMPDIR, whose paths may be too long for a socket.
    directory = leftovers.make_directory("/tmp")
    path = os.path.join(directory, "socket")
    with tempfile.TemporaryFile() as log:
        argv = [program, "system", "service", "--time=0", f"unix://{path}"]
        service = lifeline.start(argv, cleanup, stderr=log, remove=directory)
        deadline = time.monotonic() + _START_SECONDS
        while service.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(path) == 0:
                    return f"unix://{path}"
            time.sleep(0.005)
        log.seek(0)
        said = printable(log.read()[-2000:].decode(errors="replace").strip())
    raise BackendUnavailableError(
        f"`podman system service` did not start: {said or 'it gave no reason'}",
        "Make `podman info` work, or name another engine in ISOLATE_ENGINE (`none` for no engine).",
    )
