"""Install the system packages that the tests need, on Debian and Ubuntu."""

import contextlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import CACHE, DAEMON_PATH, DAEMON_ROOT, SYSTEM_PATH, say

# Each package, with the program that makes it unnecessary when that came from somewhere else.
PACKAGES: dict[str, str | None] = {
    "adduser": None,
    "bubblewrap": "bwrap",
    "curl": "curl",
    "e2fsprogs": "mke2fs",
    "gdb": "gdb",
    "git": None,
    "iproute2": "ip",
    "libdevmapper1.02.1": None,  # For dockerd.
    "libseccomp2": None,
    "mmdebstrap": None,
    "nodejs": "node",
    "podman": "podman",
    "procps": None,
    "python3-venv": None,
    "qemu-system-x86": "qemu-system-x86_64",  # Now, so that nothing is installed while tests run.
    "r-base-core": "Rscript",
    "rootlesskit": "rootlesskit",
    "runc": "runc",
    "runsc": "runsc",
    "skopeo": "skopeo",
    "squashfs-tools": "mksquashfs",
    "strace": "strace",
    "uidmap": None,
    "wget": "wget",
    "zstd": "zstd",
}

# These are unpacked, not installed. Installing would start system services, one of them an open
# registry, and would remove Docker's own packages, with which Debian's conflict.
DAEMONS = {"containerd": "containerd", "docker-registry": "docker-registry", "docker.io": "dockerd"}
PODMAN_UNITS = [
    "podman.socket",
    "podman.service",
    "podman-restart.service",
    "podman-auto-update.timer",
    "podman-auto-update.service",
]

# Debian 12 has the oldest gVisor that isolate supports, and a later one in its backports.
OLD_RELEASE = "bookworm"
OLD_VERSION = "0.0~2022"
OLD_RUNSC = CACHE / "runsc-2022"

APT = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
BACKPORTS = f"{OLD_RELEASE}-backports"
BACKPORTS_LIST = Path("/etc/apt/sources.list.d/isolate-backports.list")


def output(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True).stdout


def as_root(*argv: str | Path, check: bool = True) -> None:
    command = [str(arg) for arg in argv]
    if os.geteuid() != 0:
        if not shutil.which("sudo"):
            sys.exit(f"There is no sudo. Run this as root, then try again: {shlex.join(command)}")
        command.insert(0, "sudo")
    subprocess.run(command, check=check)


def installed_version(package: str) -> str:
    status, _, version = output("dpkg-query", "-Wf", "${db:Status-Status} ${Version}", package).partition(" ")
    return version if status == "installed" else ""


def missing_packages() -> list[str]:
    missing = [
        package
        for package, program in PACKAGES.items()
        if not installed_version(package) and not (program and shutil.which(program, path=SYSTEM_PATH))
    ]
    if not importlib.util.find_spec("ensurepip"):
        missing.append(f"python3.{sys.version_info.minor}-venv")
    return missing


def update_lists() -> None:
    # An unrelated source may be broken. If one that matters is, the next step fails.
    as_root(*APT, "update", check=False)


def mirrors(release: str, label: str) -> list[str]:
    filters = f"Codename: {release}", f"Label: {label}"
    return output("apt-get", "indextargets", "--format", "$(REPO_URI)", *filters).split()


def enable_backports() -> None:
    if mirrors(BACKPORTS, "Debian Backports"):
        return
    found = mirrors(OLD_RELEASE, "Debian")
    if not found:
        sys.exit(f"apt has no Debian mirror to take {BACKPORTS} from. Add that source, then try again.")
    say(f"Adding {BACKPORTS} to apt's sources, in {BACKPORTS_LIST}")
    with tempfile.NamedTemporaryFile("w") as file:
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        print(f"deb [signed-by={keyring}] {found[0]} {BACKPORTS} main", file=file, flush=True)
        as_root("install", "-m", "644", file.name, BACKPORTS_LIST)
    update_lists()


@contextlib.contextmanager
def unpacked(package: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "_apt")  # apt downloads as this user.
        subprocess.run([*APT, "download", package], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), f"{folder}/files"], check=True)
        yield Path(folder, "files")


def unpack_old_runsc() -> None:
    say(f"Unpacking gVisor's 2022 build to {OLD_RUNSC}")
    versions = [
        word for word in output("apt-cache", "madison", "runsc").split() if word.startswith(OLD_VERSION)
    ]
    if not versions:
        sys.exit(f"apt offers no runsc {OLD_VERSION}*. Add the source {OLD_RELEASE} main, then try again.")
    with unpacked(f"runsc={versions[0]}") as files:
        as_root("install", "-D", "-m", "755", files / "usr/bin/runsc", OLD_RUNSC)


def unpack_daemon(package: str) -> None:
    say(f"Unpacking the programs of {package} to {DAEMON_ROOT}")
    with unpacked(package) as files:
        programs = [path for path in files.glob("usr/*bin/*") if not path.is_symlink()]
        as_root("install", "-D", "-m", "755", "-t", DAEMON_ROOT, *programs)


def disable_podman_services() -> None:
    """Debian's package enables a rootful service, which the tests have no use for."""
    if shutil.which("systemctl"):
        now = ["--now"] if Path("/run/systemd/system").exists() else []
        as_root("systemctl", "--quiet", "disable", *now, *PODMAN_UNITS)


def main() -> None:
    if not shutil.which("apt-get"):
        names = ", ".join([*PACKAGES, *DAEMONS])
        sys.exit(f"There is no apt here. Install the equivalents of {names}, then run nox, from `nox[uv]`.")
    old_release = platform.freedesktop_os_release().get("VERSION_CODENAME") == OLD_RELEASE
    missing = missing_packages()
    backport = old_release and ("runsc" in missing or installed_version("runsc").startswith(OLD_VERSION))
    if backport:
        missing = [package for package in missing if package != "runsc"] + [f"runsc/{BACKPORTS}"]
    unpack = old_release and not OLD_RUNSC.exists()
    daemons = [package for package, program in DAEMONS.items() if not shutil.which(program, path=DAEMON_PATH)]
    if missing:
        say(f"Installing system packages: {' '.join(missing)}")
    if missing or unpack or daemons:
        say("Updating apt's package lists")
        update_lists()
    if backport:
        enable_backports()
    if missing:
        as_root(*APT, "install", "--yes", "--no-install-recommends", *missing)
    if "podman" in missing:
        disable_podman_services()
    for package in daemons:
        unpack_daemon(package)
    if unpack:
        unpack_old_runsc()
    if not OLD_RUNSC.exists():
        say("Only Debian 12 packages gVisor's 2022 build. To test one, set ISOLATE_TEST_OLD_RUNSC.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed with status {error.returncode}: {shlex.join(map(str, error.cmd))}")
