"""`backend="strongest"`: the deepest backend that really starts, by the trials that `doctor` makes.

What took long to find out is kept on disk. A quick refusal, as for a missing program, is not: it is asked
again by the next process, so that what has been installed since is used at once.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import attrs

from ...errors import BackendUnavailableError, WeakerIsolationWarning
from ...host import caller, leftovers
from ...host.paths import cache_directory
from . import starts
from .starts import Start

_VERSION = 1
_KEPT_SECONDS = 3600
_SLOW_SECONDS = 3
_SETTINGS = ("PATH", "HOME", "XDG_", "ISOLATE_", "DOCKER_", "CONTAINER_")

_lock = threading.Lock()
_known: dict[str, dict[str, Start]] = {}


def strongest(depths: Iterable[str]) -> str:
    """The first of these names that starts."""
    with _lock:
        host = _fingerprint()
        if host not in _known:
            _known[host] = _load(host)
        passed_over: list[Start] = []
        for name in depths:
            if name not in _known[host]:
                _store(host, starts.try_starting([name], starts.DEADLINE))
            if _known[host][name].works:
                _warn_of(passed_over, name)
                return name
            passed_over.append(_known[host][name])
        del _known[host]
    raise BackendUnavailableError(
        "No backend starts on this host.\n" + "\n".join(f"{s.backend}: {s.cause}" for s in passed_over),
        "Run `isolate doctor`, which gives the remedy for each.",
    )


def remember(found: Iterable[Start]) -> None:
    with _lock:
        _store(_fingerprint(), found)


def _warn_of(passed_over: list[Start], chosen: str) -> None:
    if late := [start.backend for start in passed_over if start.timed_out]:
        caller.warn(
            f"backend='strongest' is {chosen}, since {' and '.join(late)} did not start in time. If the host "
            "was only busy, `isolate doctor` tries again.",
            WeakerIsolationWarning,
        )


def _fingerprint() -> str:
    """Of what decides whether a backend starts: the boot, the container, the user and the settings."""
    facts = [
        sys.executable,
        __file__,
        *sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith(_SETTINGS)),
    ]
    with contextlib.suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/mnt")
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _path() -> Path:
    return cache_directory() / "starts.json"


def _read(host: str) -> dict[str, tuple[float, Start]]:
    """The cache only saves time, so one that is missing, stale or damaged counts as empty."""
    try:
        stored = json.loads(_path().read_text())
        if (stored["version"], stored["host"]) != (_VERSION, host):
            return {}
        fresh = (row for row in stored["starts"] if 0 <= time.time() - row["time"] < _KEPT_SECONDS)
        return {row["start"]["backend"]: (row["time"], Start(**row["start"])) for row in fresh}
    except (OSError, BackendUnavailableError, ValueError, KeyError, TypeError):
        return {}


def _load(host: str) -> dict[str, Start]:
    return {name: start for name, (_, start) in _read(host).items()}


def _store(host: str, found: Iterable[Start]) -> None:
    rows = _read(host)
    for start in found:
        _known.setdefault(host, {})[start.backend] = start
        rows[start.backend] = time.time(), start
    kept = [(when, start) for when, start in rows.values() if start.works or start.seconds >= _SLOW_SECONDS]
    if not any(start.works for _, start in kept):
        kept = [(when, start) for when, start in kept if not start.timed_out]  # the host may just be busy
    listed = [{"time": when, "start": attrs.asdict(start)} for when, start in kept]
    with (
        contextlib.suppress(OSError, BackendUnavailableError),
        leftovers.temporary_directory(_path().parent) as folder,
    ):
        new = Path(folder, "new")
        new.write_text(json.dumps({"version": _VERSION, "host": host, "starts": listed}))
        new.replace(_path())
