"""What no mount may show, and what it may show only on purpose.

A place is recognised by its inode, so a link, `..` or a bind mount is no way round.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from ..errors import BackendUnavailableError, PolicyError
from ..host.paths import cache_location
from ..linux.procfs import unescape
from ..policy.mount import Mount
from .layout import ancestors, is_within

# Any other failure, such as having no descriptor left, must not pass for "there is nothing to hide".
_OUT_OF_REACH = (FileNotFoundError, NotADirectoryError, PermissionError)
_KERNEL_MOUNT = re.compile(r"^\S+ (\S+) (?:proc|sysfs|cgroup2?|devpts|debugfs|securityfs|bpf) ", re.MULTILINE)
_SYSTEM_SOCKETS = (
    "/run/docker.sock",
    "/run/docker/containerd/containerd.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/crio/crio.sock",
    "/run/dbus/system_bus_socket",
    "/run/systemd/private",
    "/run/libvirt/libvirt-sock",
    "/var/lib/incus/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
)
_USERS_SOCKETS = (".docker/run/docker.sock", ".docker/desktop/docker.sock", ".colima/default/docker.sock")
_ENGINE_VARIABLES = ("ISOLATE_ENGINE", "DOCKER_HOST", "CONTAINER_HOST")
_CREDENTIALS = (
    *(".ssh", ".gnupg", ".password-store", ".local/share/keyrings", ".pki", ".mozilla"),
    *(".aws", ".azure", ".config/gcloud", ".oci", ".kube", ".docker", ".config/containers"),
    *(".config/gh", ".config/google-chrome", ".config/chromium", ".terraform.d", ".vault-token"),
    *(".netrc", ".git-credentials", ".pgpass", ".pypirc", ".npmrc", ".cargo/credentials.toml"),
    ".cache/huggingface/token",
)
# From this Landlock ABI on, the kernel keeps the guest from a host's socket.
LANDLOCK_STOPS_SOCKETS = 9


def check_reach(mount: Mount, hidden: Collection[str]) -> None:
    """`hidden` is what the mount excludes, relative to its source."""
    view = _View(mount, hidden)
    for place in ("/", "/run", "/dev", *_kernel_places()):
        is_inside = place not in ("/", "/run") and view.lies_in(place) and not view.lies_beneath("/dev/shm")
        if is_inside or view.shows(place) is not None:
            view.refuse(place, "through which code can control the host", "")
    # Even a read-only mount lets code connect to a socket. A copy has none.
    for place in _control_sockets() if mount.mode != "copy" else ():
        if view.shows(place) is not None:
            view.refuse(place, "through which code can control the host", " Or use mode='copy'.")
    with contextlib.suppress(BackendUnavailableError):  # there is no home directory, and so no cache
        cache = cache_location()
        is_at_stake = mount.mode != "copy" or _holds_more_than_etc(cache)
        if is_at_stake and (view.lies_in(cache) or view.shows(cache) is not None):
            view.refuse(cache, "where isolate keeps what it runs", " Or move that with ISOLATE_CACHE.")
    if not mount.allow_credentials:
        _check_credentials(view)


def _holds_more_than_etc(cache: str) -> bool:
    """Every start leaves a copy of /etc there, and all of that is public."""
    try:
        return os.listdir(cache) != ["etc"]
    except _OUT_OF_REACH:
        return os.path.exists(cache)


def _check_credentials(view: _View) -> None:
    opt_in = " If you mean it, pass allow_credentials=True, or add `allow-credentials` to --mount's mode."
    for home in _homes():
        if view.shows(home) is not None:
            view.refuse(home, "a whole home directory, with any credentials in it", opt_in)
        for place in filter(os.path.exists, (f"{home}/{name}" for name in _CREDENTIALS)):
            if view.lies_in(place) or view.shows(place) is not None:
                view.refuse(place, "which holds credentials", opt_in)


class _View:
    def __init__(self, mount: Mount, hidden: Collection[str]) -> None:
        self._source, self._hidden = str(mount.source), hidden
        self._identity = _identity(self._source)
        self._above = {_identity(path) for path in ancestors(self._source)} - {None}

    def lies_beneath(self, place: str) -> bool:
        return _identity(place) in self._above

    def lies_in(self, place: str) -> bool:
        return _identity(place) in self._above | {self._identity}

    def shows(self, place: str) -> str | None:
        """Where `place` is, or would be, relative to the source; None if it is outside, or hidden."""
        real = os.path.realpath(place)
        for holder in (real, *ancestors(real), "/"):
            if _identity(holder) == self._identity:
                relative = real[len(holder) :].lstrip("/")
                return None if any(is_within(relative, path) for path in self._hidden) else relative
        return None

    def refuse(self, place: str, why: str, otherwise: str) -> None:
        relative = self.shows(place)
        exclude = f", or add exclude=[{relative!r}], which has to exist" if relative else ""
        raise PolicyError(
            f"mounts: {self._source} would show {place}, {why}. "
            f"Mount only the files that are needed{exclude}.{otherwise}"
        )


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _kernel_places() -> list[str]:
    """Also where they are mounted a second time, as /host/proc is in many containers."""
    try:
        table = os.fsdecode(Path("/proc/self/mounts").read_bytes())
    except _OUT_OF_REACH:
        table = ""
    spelled = (p for p in _KERNEL_MOUNT.findall(table) if not p.startswith(("/proc/", "/sys/", "/dev/")))
    return list(dict.fromkeys(("/proc", "/sys", *map(unescape, spelled))))


def _control_sockets() -> Iterator[str]:
    """Those of engines and buses, and the directories in which a user's appear."""
    named = (os.environ.get(name, "") for name in _ENGINE_VARIABLES)
    yield from (url.removeprefix("unix://") for url in named if url.startswith("unix:///"))
    runtimes = {os.environ.get("XDG_RUNTIME_DIR", "")}
    if sys.platform == "linux":
        runtimes.add(f"/run/user/{os.geteuid()}")
    runtimes = set(filter(posixpath.isabs, runtimes))
    yield from runtimes
    usual = [*_SYSTEM_SOCKETS, *(f"{home}/{name}" for home in _homes() for name in _USERS_SOCKETS)]
    usual += (
        f"{runtime}/{name}" for runtime in runtimes for name in ("podman/podman.sock", "systemd/private")
    )
    yield from filter(os.path.exists, usual)


def _homes() -> list[str]:
    """By HOME, by the account, and of whoever ran sudo."""
    homes = [os.path.expanduser("~")]
    if sys.platform != "win32":
        import pwd

        for uid in (str(os.geteuid()), os.environ.get("SUDO_UID", "")):
            with contextlib.suppress(KeyError, ValueError, OverflowError):
                homes.append(pwd.getpwuid(int(uid)).pw_dir)
    return list(filter(os.path.isdir, dict.fromkeys(homes)))


def sockets_to_mask(mount: Mount, hidden: Collection[str]) -> Iterator[str]:
    """The sockets in a live mount, relative to its source. The search is spared where Landlock stops them."""
    if mount.mode == "copy" or sys.platform != "linux":
        return
    from ..shared import landlock

    waiting = [""] if landlock.abi() < LANDLOCK_STOPS_SOCKETS else []
    while waiting:
        prefix = waiting.pop()
        with contextlib.suppress(*_OUT_OF_REACH), os.scandir(f"{mount.source}/{prefix}") as entries:
            for entry in entries:
                if (
                    entry.is_file(follow_symlinks=False)
                    or entry.is_symlink()
                    or prefix + entry.name in hidden
                ):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{prefix}{entry.name}/")
                elif _is_socket(entry):
                    yield prefix + entry.name


def _is_socket(entry: os.DirEntry[str]) -> bool:
    try:
        return stat.S_ISSOCK(entry.stat(follow_symlinks=False).st_mode)
    except FileNotFoundError:
        return False
