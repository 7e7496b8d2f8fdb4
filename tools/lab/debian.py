"""Getting QEMU, a kernel and BusyBox from Debian's packages."""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .plan import LabError

_SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"

# Each package with a file that shows it to be installed. The lab sees the host's /usr.
_ALWAYS = {"qemu-system-x86": "qemu-system-x86_64", "e2fsprogs": "mke2fs", "uidmap": "newuidmap"}
_FOR_SYSTEMD = {
    "systemd": "busctl",
    "dbus": "/lib/systemd/system/dbus.service",
    "dbus-user-session": "/usr/lib/systemd/user/dbus.socket",
}


def cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    directory = Path(os.environ.get("ISOLATE_LAB_CACHE") or Path(base, "isolate-lab")).absolute()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def program(name: str) -> str:
    return shutil.which(name, path=_SEARCH_PATH) or name


def install_missing(*, systemd: bool) -> None:
    install(_ALWAYS | _FOR_SYSTEMD if systemd else _ALWAYS)


def install(needed: dict[str, str]) -> None:
    missing = [package for package, sign in needed.items() if not os.path.exists(program(sign))]
    if missing:
        _say(f"installing {', '.join(missing)} with apt-get")
        _apt_as_root("update")
        _apt_as_root("install", "--yes", "--no-install-recommends", *missing)


def unpacked(package: str, finish: Callable[[Path], None] | None = None) -> Path:
    """Unpack a package into the cache, once. Installing a kernel would change how the host boots."""
    cache = cache_directory()
    target = cache / package
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _say(f"unpacking Debian's {package} into {cache}")
            with tempfile.TemporaryDirectory(dir=cache) as work:
                try:
                    _download(package, work)
                except LabError:  # The package lists may be absent or out of date.
                    _apt_as_root("update")
                    _download(package, work)
                tree = Path(work, "tree")
                _run(["dpkg-deb", "--extract", str(next(Path(work).glob("*.deb"))), str(tree)])
                if finish:
                    finish(tree)
                tree.rename(target)
    return target


def _download(package: str, directory: str) -> None:
    # A kernel's metapackage is empty, and depends on the current image.
    image = re.search(r"Depends: (linux-image-\S+)", _run(["apt-cache", "depends", package]))
    _run(["apt-get", "download", image[1] if image else package], cwd=directory)


def _apt_as_root(*words: str) -> None:
    sudo = ["sudo"] if os.geteuid() else []
    _run([*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-oDPkg::Lock::Timeout=300", *words])


def _run(argv: list[str], cwd: str | None = None) -> str:
    remedy = "The lab needs Debian's packages. Run it once as root on Debian, or in a Debian container."
    env = os.environ | {"LC_ALL": "C", "PATH": _SEARCH_PATH}
    try:
        done = subprocess.run(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1200
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LabError(f"`{shlex.join(argv)}` failed: {error}", remedy) from error
    if done.returncode:
        raise LabError(f"`{shlex.join(argv)}` failed:\n{done.stderr[-2000:].strip()}", remedy)
    return done.stdout


def _say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)
