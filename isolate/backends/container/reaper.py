"""The reaper: a process outside the wall that removes the caller's containers if the caller dies.

The agent exits when its stream ends, but the guest may have taken the agent over. This file is also the
reaper's script. It imports the SDK only if there is something to remove, and uses nothing Linux-only.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import IO, Any, TypedDict

_SECONDS_TO_REMOVE = 30
# The engine may still be carrying out the dead caller's request to create.
_SECONDS_TO_SETTLE = 2
_OWNER_POLL_SECONDS = 0.25


class Removal(TypedDict):
    """How to remove one container. `client` has the SDK's arguments, and `folder` goes too, if any."""

    client: Mapping[str, Any]
    created: bool
    podman: str | None
    folder: str


# By each container's name. None means that it has gone.
News = Mapping[str, Removal | None]


def remove(api: Any, name: str) -> None:
    """Return once the container has gone. An engine refuses while it is itself removing one that exited."""
    from docker.errors import APIError, NotFound

    deadline, pause = time.monotonic() + _SECONDS_TO_REMOVE, 0.002
    while True:
        try:
            api.remove_container(name, v=True, force=True)
            return
        except NotFound:
            return
        except APIError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 2, 0.1)


def remove_without_service(podman: str, name: str) -> None:
    """Podman's containers outlive its service, and its program reaches them without one."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            [podman, "rm", "--force", "--ignore", "--time=0", "--volumes", name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_REMOVE,
            check=False,
        )


def apply(watched: dict[str, Removal], news: News) -> None:
    for name, facts in news.items():
        if facts is None:
            watched.pop(name, None)
        else:
            watched[name] = facts


# In the reaper.


def _listen(pipe: IO[bytes], watched: dict[str, Removal]) -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            apply(watched, pickle.load(pipe))


def _sweep(name: str, facts: Removal) -> None:
    import docker

    if not facts["created"]:
        time.sleep(_SECONDS_TO_SETTLE)
    try:
        with docker.APIClient(**facts["client"]) as api:
            remove(api, name)
    except OSError:
        if facts["podman"]:
            remove_without_service(facts["podman"], name)
    finally:
        if facts["folder"]:
            shutil.rmtree(facts["folder"], ignore_errors=True)


def _main(owner: str, packages: str) -> None:
    sys.path.append(packages)
    watched: dict[str, Removal] = {}
    listener = threading.Thread(target=_listen, args=(sys.stdin.buffer, watched), daemon=True)
    listener.start()
    # The pipe alone would not do where the owner can fork, since a fork may hold it.
    while listener.is_alive() and (os.name != "posix" or os.getppid() == int(owner)):
        listener.join(_OWNER_POLL_SECONDS)
    listener.join(_OWNER_POLL_SECONDS)
    sweeps = [threading.Thread(target=_sweep, args=item) for item in list(watched.items())]
    for sweep in sweeps:
        sweep.start()
    for sweep in sweeps:
        sweep.join()
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
