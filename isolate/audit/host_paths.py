"""Which of the host's paths a container should not see."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator

from .report import Severity

_HOME = r"(~[^/]*|/root|/home/[^/]+|/Users/[^/]+)"
_SOCKET = re.compile(
    r"(.*/)?(docker[\w.-]*|podman[\w.-]*|containerd|crio|cri-dockerd|buildkitd|balena[\w-]*)\.sock"
    r"|.*/(lxd|incus)/unix\.socket|.*/pipe/(docker|podman)[\w-]*"
)
_SOCKET_DIRECTORY = re.compile(
    r"/var|/run(/user(/[^/]+)?)?(/(docker|podman|containerd|crio|buildkit|k3s|k3s/containerd))?"
    rf"|{_HOME}/\.docker/(run|desktop)"
)
_EXPOSED: tuple[tuple[str, Severity, str], ...] = (
    ("/", "high", "every file of the host, with its /proc and the engine's socket"),
    ("/proc(/.*)?", "high", "the host's processes and kernel settings"),
    ("/sys(/.*)?", "high", "the host's kernel and hardware settings"),
    ("/dev", "high", "all of the host's devices"),
    (r"/dev/(k?mem|port|(sd|vd|xvd)[a-z]+\d*|(nvme|mmcblk|md|dm-)\d.*)", "high", "a disk or the memory, raw"),
    ("/dev/(disk|mapper)(/.*)?", "high", "disks, raw"),
    ("/etc|/etc/(shadow|sudoers.*|ssh|cron.*)|/boot", "high", "the host's accounts or start-up files"),
    ("/var/lib(/(docker|containers|containerd))?", "high", "the files of every other container"),
    (
        "/var/lib/kubelet(/pods|/pki(/.*)?)?|/etc/kubernetes(/pki(/.*)?|/manifests|/[^/]+[.]conf)?|/var/lib/etcd",
        "high",
        "the node's credentials, or what other pods keep secret",
    ),
    (f"/home|/Users|{_HOME}", "medium", "a whole home directory, with its credentials"),
    (rf"{_HOME}/\.(ssh|aws|azure|gnupg|kube|docker|config/gcloud)(/.*)?", "medium", "credentials"),
)
# Where images customarily ask for the host's tree, or a part of it, to be mounted.
_HOST_PREFIX = re.compile(r"(/mnt|/media)?/(host(fs|[-_]?root)?|rootfs)([/_-]|$|(?=proc|sys|dev|etc))")


def expected_at(target: str) -> str | None:
    """The host's path that a mount point in an image is meant for, where its name tells."""
    path = _tidy(f"/{target}")
    if prefix := _HOST_PREFIX.match(path):
        return _tidy(f"/{path[prefix.end() :]}")
    # An image has its own /etc, /home and /var/lib/docker, but no such file and no second kernel.
    return path if is_socket(path) or re.fullmatch("/(proc|sys)(/.*)?|/dev", path) else None


def spellings(source: str, *, local: bool) -> Iterator[str]:
    """The path tidied, then, if it is a path of this machine, with its links followed."""
    yield _tidy(source)
    if local and os.path.isabs(source) and "\0" not in source:
        yield _tidy(os.path.realpath(source))


def _tidy(path: str) -> str:
    # People on Windows write //var/run/docker.sock, and `normpath` keeps two slashes.
    path = posixpath.normpath(re.sub(r"[\\/]+", "/", path))
    return re.sub(r"^/var/run(?=/|$)", "/run", path)


def is_socket(path: str) -> bool:
    return bool(_SOCKET.fullmatch(path))


def holds_socket(path: str) -> bool:
    return bool(_SOCKET_DIRECTORY.fullmatch(path))


def exposure(path: str) -> tuple[Severity, str] | None:
    return next(((severity, what) for form, severity, what in _EXPOSED if re.fullmatch(form, path)), None)
