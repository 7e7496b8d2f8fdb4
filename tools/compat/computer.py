"""A real Debian image with services, accounts and tools. `python -m tools.compat.computer` prints its path.

Building it takes root and some minutes, once. Anyone can then read it.
"""

import fcntl
import hashlib
import os
import platform
import subprocess

from tests.support import archives
from tests.support.images import PATH, output
from tools.runner import CACHE, SYSTEM_PATH, say

PACKAGES = (
    *("postgresql", "sudo", "openssh-server", "openssh-client", "git", "procps", "iputils-ping"),
    *("libcap2-bin", "gcc", "libc6-dev", "gdb", "python3", "python3-psycopg"),
)
USER, CHECKOUT = "dev", "/srv/project"

# Run in the new root. `total` reads one element too many, and the last row is missing.
_CUSTOMIZE = rf"""
set -eu
useradd --create-home --shell /bin/bash --uid 1000 {USER}
echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/{USER}
chmod 440 /etc/sudoers.d/{USER}
mkdir -p {CHECKOUT}/src
cd {CHECKOUT}
cat > src/total.c <<'END'
#include <stdio.h>

static int total(int **rows, int count) {{
    int sum = 0;
    for (int i = 0; i <= count; i++)
        sum += *rows[i];
    return sum;
}}

int main(void) {{
    int a = 40, b = 2, *rows[] = {{&a, &b, NULL}};
    printf("%d\n", total(rows, 2));
}}
END
git init -q -b main
git add .
git -c user.name=Someone -c user.email=someone@example.test commit -qm 'Add up the rows'
chown -R {USER}: .
"""
_LEFT_OUT = ("/usr/share/doc/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/man/man*/*")


def archive():
    """An OCI archive with PostgreSQL, sshd, gcc and gdb. Its `USER` may sudo, and owns a git checkout."""
    recipe = hashlib.sha256(repr((PACKAGES, _CUSTOMIZE)).encode()).hexdigest()[:12]
    path = CACHE / "computer" / f"{recipe}.oci.tar"
    if not path.exists():
        if os.geteuid() != 0:
            raise PermissionError("Build the image first, as root: python -m tools.compat.computer")
        umask = os.umask(0o022)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not path.exists():
                    _build(path)
        finally:
            os.umask(umask)
    return path


def _build(path):
    say(f"Building {path}")
    config = {"Env": [PATH, "LANG=C.UTF-8"], "User": USER, "WorkingDir": CHECKOUT, "Cmd": ["bash"]}
    files = archives.oci_files([_bootstrap()], config=config)
    archives.write(path.with_suffix(".partial"), files).rename(path)


def _bootstrap():
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    line = "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"
    targets = output(
        "apt-get", "indextargets", "--format", line, f"Release: {release}", "Identifier: Packages"
    )
    settings = output("apt-config", "dump", "Acquire::http", "Acquire::https", "Acquire::Check-Valid-Until")
    command = [
        *("mmdebstrap", "--quiet", "--variant=minbase", "--format=tar", f"--include={','.join(PACKAGES)}"),
        *(f"--aptopt={setting}" for setting in settings.decode().splitlines()),
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        "--dpkgopt=force-unsafe-io",
        '--customize-hook=chroot "$1" sh -c "$CUSTOMIZE"',
        # How this machine reaches its mirrors is no part of the image.
        '--customize-hook=rm -f "$1"/etc/apt/apt.conf.d/99mmdebstrap; : > "$1"/etc/apt/sources.list',
        *(release, "-", *sorted(set(targets.decode().splitlines()))),
    ]
    environment = {"PATH": SYSTEM_PATH, "TMPDIR": "/tmp", "CUSTOMIZE": _CUSTOMIZE}
    return subprocess.check_output(command, env=os.environ | environment)


if __name__ == "__main__":
    print(archive())
