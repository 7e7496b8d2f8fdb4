"""The lifeline: a process outside the wall that removes the caller's containers if the caller dies.

The agent exits when its stream ends, but the guest may have taken the agent over. This file is also the
reaper's script. It imports the SDK only if there is something to remove, and uses nothing Linux-only.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import IO, Any

_SECONDS_TO_REMOVE = 30
# The engine may still be carrying out the dead caller's request to create.
_SECONDS_TO_SETTLE = 2
_OWNER_POLL_SECONDS = 0.25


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


class _Reaper:
    """The caller's end. The process starts on first use, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._watched: dict[str, Mapping[str, Any]] = {}

    def update(self, name: str, facts: Mapping[str, Any] | None) -> None:
        with self._lock:
            _apply(self._watched, {name: facts})
            if self._process:
                with contextlib.suppress(OSError):
                    return self._send({name: facts})
                self.stop()
            if self._watched:
                # Not all of sys.path, which may lead into a directory that the guest can write.
                packages = os.path.dirname(sys.modules["docker"].__path__[0])
                self._process = subprocess.Popen(
                    [sys.executable, "-I", __file__, str(os.getpid()), packages],
                    bufsize=0,
                    cwd=os.sep,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    # A signal to the caller's group or console must not take the reaper too.
                    start_new_session=True,
                    creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
                )
                self._send(self._watched)
            return None

    def _send(self, news: Mapping[str, Any]) -> None:
        assert self._process
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(news))

    def stop(self, *, wait: bool = True) -> None:
        process, self._process = self._process, None
        if process:
            assert process.stdin
            process.stdin.close()
            if wait:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_REMOVE)
            process.returncode = 0


_reaper = _Reaper()


def watch(name: str, client: Mapping[str, Any], *, created: bool, podman: str | None, folder: str) -> None:
    """`client` has the arguments for the SDK, and `folder` is a directory to delete as well, if any."""
    _reaper.update(name, {"client": client, "created": created, "podman": podman, "folder": folder})


def forget(name: str) -> None:
    _reaper.update(name, None)


def _leave_to_parent() -> None:
    global _reaper
    _reaper.stop(wait=False)
    _reaper = _Reaper()


atexit.register(lambda: _reaper.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


def _apply(watched: dict[str, Mapping[str, Any]], news: Mapping[str, Any]) -> None:
    for name, facts in news.items():
        if facts is None:
            watched.pop(name, None)
        else:
            watched[name] = facts


# In the reaper.


def _listen(pipe: IO[bytes], watched: dict[str, Mapping[str, Any]]) -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            _apply(watched, pickle.load(pipe))


def _sweep(name: str, facts: Mapping[str, Any]) -> None:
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
    watched: dict[str, Mapping[str, Any]] = {}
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
