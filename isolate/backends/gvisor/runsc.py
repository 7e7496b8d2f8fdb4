"""Finding `runsc`, and speaking to whichever release it is."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess

import attrs

from ...errors import BackendUnavailableError, printable
from ..support.downloaded import find_installed

_REMEDY = (
    "Run `isolate setup gvisor`, install runsc (`apt-get install runsc`), or name it: Gvisor(runsc=PATH)."
)

# Each is passed to a release that has the flag. A release without it has nothing to switch off.
_SETTINGS = {
    "network": "none",
    "host-uds": "none",
    "host-fifo": "none",
    "overlay2": "none",
    "net-raw": "false",
    # The cgroup is ours to make, and is already around runsc.
    "ignore-cgroups": "true",
    # By default, gofers share a namespace that is kept in a bind mount.
    "gofer-network-namespace": "new",
}


def locate(named: str | None = None) -> str | None:
    return shutil.which(named) if named else find_installed("runsc") or shutil.which("runsc")


@attrs.frozen
class Runsc:
    path: str
    modified: int
    known_flags: frozenset[str]

    @classmethod
    def find(cls, named: str | None) -> Runsc:
        path = locate(named)
        if path is None:
            missing = f"{named} is not an executable file" if named else "runsc is not on PATH"
            raise BackendUnavailableError(f"The gvisor backend cannot start: {missing}.", _REMEDY)
        path = os.path.realpath(path)
        return cls(path, os.stat(path).st_mtime_ns, _known_flags(path))

    @property
    def is_old(self) -> bool:
        return "directfs" not in self.known_flags

    @property
    def can_checkpoint(self) -> bool:
        """Earlier releases end the sandbox as they save it. This flag came a month after that changed."""
        return not self.is_old and b"-exclude-committed-zero-pages" in _ask(self.path, "help", "checkpoint")

    @property
    def nvidia_drivers(self) -> list[str]:
        """The versions that its nvproxy supports. A release that cannot list them prints its usage."""
        listing = _ask(self.path, "nvproxy", "list-supported-drivers").decode(errors="replace")
        return re.findall(r"^\d+(?:\.\d+){1,2}$", listing, re.MULTILINE)

    def flags(self, platform: str | None, *, redirects: bool = False) -> list[str]:
        settings = {name: value for name, value in _SETTINGS.items() if name in self.known_flags}
        if redirects:
            # The agent sets its table through a raw socket. The workload has no capability to open one.
            settings["net-raw"] = "true"
        if platform:
            settings["platform"] = platform
        if self.is_old:
            # Such a release drops to the id 65534, which our namespace lacks, unless it is told this.
            settings["rootless"] = "true"
        return [f"--{name}={value}" for name, value in settings.items()]


def _ask(path: str, *arguments: str) -> bytes:
    return _answer(path, os.stat(path).st_mtime_ns, arguments)


@functools.cache
def _answer(path: str, modified: int, arguments: tuple[str, ...]) -> bytes:
    try:
        done = subprocess.run([path, *arguments], capture_output=True, timeout=60, env={}, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailableError(f"`{path} {' '.join(arguments)}` failed: {error}.", _REMEDY) from None
    return done.stdout + done.stderr


def _known_flags(path: str) -> frozenset[str]:
    text = _ask(path, "flags").decode(errors="replace")
    flags = frozenset(re.findall(r"^\s+--?([\w-]+)", text, re.MULTILINE))
    if not {"network", "ignore-cgroups", "host-uds"} <= flags:
        raise BackendUnavailableError(
            f"{path} is not a runsc of December 2022 or later. It said {printable(text.strip()[-200:])!r}.",
            _REMEDY,
        )
    return flags
