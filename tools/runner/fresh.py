"""Run the README's two commands in a new Debian root that has only Python and git added. It takes root.

Arguments go to `tests/run`. Only downloads are kept for the next time, beneath `KEPT`: the bare root, the
test images, and the caches of apt, pip and uv. How to reach the mirrors is taken from the host's settings.
"""

import ast
import configparser
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import CACHE, SYSTEM_PATH, account, locked, say
from .packages import output

KEPT = CACHE / "fresh"
CHECKOUT = "root/isolate"
DOWNLOADS = {
    "apt": "var/cache/apt/archives",
    "pip": "root/.cache/pip",
    "uv": "root/.cache/uv",
    "images": f"{CACHE.relative_to('/')}/images",
}
BASE_LIFE = 7 * 24 * 3600

APT_SETTINGS = ("Acquire::http", "Acquire::https", "Acquire::Check-Valid-Until", "Acquire::Check-Date")
PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "cert", "timeout", "default-timeout")
VARIABLES = ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_HTTP_TIMEOUT", "TERM")

# A chroot would forbid user namespaces, hence pivot_root. The shell is PID 1, so nothing outlives it.
ENTER = r"""
set -eu
mount --rbind . .
cd "$PWD"
mount -t proc proc proc
mount -t sysfs sysfs sys
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount -t tmpfs -o mode=755 dev dev
for node in null zero full random urandom tty fuse net/tun; do
    if [[ -e /dev/$node ]]; then cp -a --parents /dev/$node .; fi
done
cp -a /dev/{fd,stdin,stdout,stderr} dev
mkdir dev/pts dev/shm
ln -s pts/ptmx dev/ptmx
mount -t devpts -o newinstance,ptmxmode=0666 devpts dev/pts
mount -t tmpfs shm dev/shm
%(downloads)s
pivot_root . .
umount -l .
cd /%(checkout)s

answer=$(./try run -c 'print(6 * 7)')
echo "tests > ./try printed $answer, after $SECONDS s"
[[ $answer == 42 ]]
status=0
tests/run "$@" || status=$?
echo "tests > tests/run exited with $status, after $SECONDS s"
exit $status
"""


def base(release: str) -> Path:
    """The bare root, as an archive."""
    archive = KEPT / f"{release}.tar"
    if archive.exists() and time.time() - archive.stat().st_mtime < BASE_LIFE:
        return archive
    line = "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"
    sources = {
        source
        for suite in (release, f"{release}-updates", f"{release}-security")
        for source in output(
            "apt-get", "indextargets", "--format", line, f"Release: {suite}", "Identifier: Packages"
        ).splitlines()
    }
    if not sources:
        sys.exit(f"apt has no mirror for {release}. Add one, run `apt-get update`, then try again.")
    say(f"Bootstrapping {release} into {archive}")
    options = ["--quiet", "--variant=minbase", "--include=python3,git", "--format=tar"]
    options += (f"--aptopt={setting}" for setting in output("apt-config", "dump", *APT_SETTINGS).splitlines())
    options += ["--dpkgopt=force-unsafe-io"]
    partial = archive.with_suffix(".partial")
    subprocess.run(["mmdebstrap", *options, release, partial, *sorted(sources)], check=True)
    return partial.rename(archive)


def carry(root: Path, file: str) -> str:
    """Copy a file of this machine's in, and return its path there."""
    path = Path("/etc/machine", Path(file).absolute().relative_to("/"))
    (root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, root / path.relative_to("/"))
    return str(path)


def pip_settings(root: Path) -> dict[str, str]:
    """Those that say how to reach an index. Wheels on this machine's disk stay out."""
    settings = {}
    # pip lists the environment's first, though they count most.
    for line in reversed(output(sys.executable, "-m", "pip", "config", "list").splitlines()):
        key, _, spelled = line.partition("=")
        if (name := key.rpartition(".")[2]) in PIP_SETTINGS:
            words = [word for word in ast.literal_eval(spelled).split() if not word.startswith("file:")]
            if words:
                settings[name] = carry(root, words[0]) if name == "cert" else " ".join(words)
    return settings


def configure(root: Path) -> dict[str, str]:
    """Return the environment to run in."""
    for name in ("etc/resolv.conf", "etc/hosts"):
        shutil.copyfile(f"/{name}", root / name)
    authorities = Path("usr/local/share/ca-certificates")
    if ("/" / authorities).is_dir():
        shutil.copytree("/" / authorities, root / authorities, dirs_exist_ok=True)
    pip = configparser.RawConfigParser()
    pip["global"] = pip_settings(root)
    with open(root / "etc/pip.conf", "w") as file:
        pip.write(file)
    # No package may start a service, since the network is this machine's.
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    env = {
        key: value for key, value in os.environ.items() if key in VARIABLES or key.lower().endswith("_proxy")
    }
    if certificates := os.environ.get("SSL_CERT_FILE"):
        env["SSL_CERT_FILE"] = carry(root, certificates)
    # As in CI, a backend that does not start is a failure.
    return {**env, "PATH": SYSTEM_PATH, "HOME": "/root", "USER": "root", "LANG": "C.UTF-8", "CI": "1"}


def main(arguments: list[str]) -> int:
    if os.geteuid() != 0:
        sys.exit("Making a Debian root takes root. Run this with sudo.")
    os.umask(0o022)
    KEPT.mkdir(parents=True, exist_ok=True)
    with locked(KEPT), tempfile.TemporaryDirectory(prefix="root-", dir=KEPT) as private:
        root = Path(private, "root")
        root.mkdir()
        archive = base(platform.freedesktop_os_release()["VERSION_CODENAME"])
        subprocess.run(
            ["tar", "--extract", "--xattrs", "--numeric-owner", "-f", archive, "-C", root], check=True
        )
        env = configure(root)
        account.copy_checkout(root / CHECKOUT)
        for name, place in DOWNLOADS.items():
            for folder in (KEPT / name, root / place):
                folder.mkdir(parents=True, exist_ok=True)
        binds = "\n".join(f"mount --bind {KEPT / name} {place}" for name, place in DOWNLOADS.items())
        script = ENTER % {"downloads": binds, "checkout": CHECKOUT}
        # The mounts exist only in this namespace, so removing the root from outside crosses none of them.
        unshare = ["unshare", "--mount", "--propagation=private", "--pid", "--kill-child"]
        argv = [*unshare, "bash", "-c", script, "fresh", *arguments]
        return subprocess.run(argv, cwd=root, env=env, stdin=subprocess.DEVNULL).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
