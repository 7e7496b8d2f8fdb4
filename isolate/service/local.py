"""Finding this user's own service, and starting it if there is none."""

from __future__ import annotations

import functools
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from ..errors import BackendUnavailableError, printable
from ..host.locks import lock
from ..host.paths import cache_directory

SOCKET, LOG = "socket", "log"
_LONGEST_ADDRESS = 100
# A predecessor may still be pausing what it holds.
_SECONDS_TO_START = 300
_LONGEST_LOG = 10 * 2**20
# The client may have found isolate in its working directory.
_MAIN = """\
import sys
sys.path.insert(0, sys.argv[1])
import isolate
del sys.path[0]
from isolate.service.server.private import main
main()"""


def directory() -> Path:
    """It is in the cache, which is private, and which no sandbox may mount."""
    path = cache_directory() / "service" / "local"
    path.mkdir(0o700, parents=True, exist_ok=True)
    return path


def address_in(folder: Path) -> str:
    path = str(folder / SOCKET)
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        return path
    return f"/proc/self/fd/{_held_open(folder, folder.stat().st_ino)}/{SOCKET}"


@functools.cache
def _held_open(folder: Path, inode: int) -> int:
    return os.open(folder, os.O_PATH)


def ensure_local() -> str:
    """The address of a socket on which the service listens. It blocks."""
    if sys.platform != "linux":
        raise BackendUnavailableError(
            f"The local service needs Linux, and this is {sys.platform}.",
            "Run `isolate serve` on a Linux machine or VM, and set ISOLATE_URL and ISOLATE_TOKEN.",
        )
    folder = directory()
    address = address_in(folder)
    if not is_listening(address):
        with ExitStack() as cleanup:
            lock(str(folder / "starting"), cleanup, exclusive=True)
            if not is_listening(address):
                _start(folder)
    return address


def is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(None)
        return probe.connect_ex(address) == 0


def _start(folder: Path) -> None:
    log = folder / LOG
    if log.exists() and log.stat().st_size > _LONGEST_LOG:
        log.replace(log.with_suffix(".old"))
    # These are one client's, and the service is for all.
    environment = {k: v for k, v in os.environ.items() if k not in ("ISOLATE_BACKEND", "ISOLATE_TOKEN")}
    with log.open("ab") as output:
        before = output.tell()
        try:
            # It forks, and the parent leaves once the child listens. So the service is nobody's child.
            failed = subprocess.call(
                [sys.executable, "-P", "-c", _MAIN, str(Path(__file__).parents[2])],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=environment | {"ISOLATE_CACHE": str(folder.parents[1])},
                start_new_session=True,
                timeout=_SECONDS_TO_START,
            )
        except subprocess.TimeoutExpired:
            failed = True
    if failed:
        words = printable(log.read_bytes()[before:].decode(errors="replace").strip()[-1000:])
        raise BackendUnavailableError(
            f"The local service did not start: {words or 'it gave no answer'}", f"Its log is {log}."
        )
