"""Small real images, built once with mmdebstrap. `python -m tests.support.images` builds them all.

Standard library only: the runner calls this before there is a venv.
"""

import fcntl
import hashlib
import io
import os
import platform
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tools.runner import CACHE, SYSTEM_PATH, say

from . import archives

PACKAGES = {
    "busybox": ["busybox-static"],
    "node": ["nodejs", "dash"],
    "python": ["python3", "bash", "coreutils", "dash"],
}
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ENV = {"busybox": [PATH], "node": [PATH, "NODE_ENV=production"], "python": [PATH, "LANG=C.UTF-8"]}
FORMATS = {"oci": archives.oci_files, "docker": archives.docker_files}
LEFT_OUT = ("dev/", "etc/apt", "usr/share/doc", "usr/share/info", "usr/share/locale", "usr/share/man", "var/")

# A change to the recipe makes new images.
RECIPE = hashlib.sha256(Path(__file__).read_bytes() + Path(archives.__file__).read_bytes()).hexdigest()[:12]


def archive(name, format="oci"):
    """The archive of "busybox", "node" or "python", in the format "oci" or "docker"."""
    shared = CACHE / "images" / RECIPE / f"{name}.{format}.tar"
    if shared.exists():
        return shared
    own = Path.home() / ".cache/isolate-tests/images" / RECIPE / shared.name
    path = shared if os.geteuid() == 0 else own
    umask = os.umask(0o022)  # Other accounts read root's images.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name(f"{name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                build(name, path.parent)
    finally:
        os.umask(umask)
    return path


def build(name, folder):
    say(f"Building the image {name} in {folder}")
    base = bootstrap(PACKAGES[name])
    layers = [base, archives.tar(*finishing_touches(name, base))]
    for format, files in FORMATS.items():
        partial = archives.write(folder / f"{name}.partial", files(layers, env=ENV[name]))
        partial.rename(folder / f"{name}.{format}.tar")


def output(*argv):
    return subprocess.check_output(argv, env=os.environ | {"PATH": SYSTEM_PATH, "TMPDIR": "/tmp"})


def bootstrap(packages):
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    line = "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"
    targets = output(
        "apt-get", "indextargets", "--format", line, f"Release: {release}", "Identifier: Packages"
    )
    settings = output("apt-config", "dump", "Acquire::http", "Acquire::https", "Acquire::Check-Valid-Until")
    tree = output(
        "mmdebstrap",
        "--quiet",
        "--variant=extract",
        "--format=tar",
        f"--include={','.join(packages)}",
        *(f"--aptopt={setting}" for setting in settings.decode().splitlines()),
        release,
        "-",
        *sorted(set(targets.decode().splitlines())),
    )
    with tarfile.open(fileobj=io.BytesIO(tree)) as source:
        return archives.tar(
            *(
                (member, source.extractfile(member).read() if member.isreg() else b"")
                for member in source
                if not member.name.removeprefix("./").startswith(LEFT_OUT)
            )
        )


def finishing_touches(name, base):
    """What the packages' scripts would have made, had they run."""
    yield archives.directory("tmp", 0o1777)
    yield archives.file("etc/passwd", b"root:x:0:0:root:/root:/bin/sh\n")
    yield archives.file("etc/group", b"root:x:0:\n")
    with tarfile.open(fileobj=io.BytesIO(base)) as source:
        members = {member.name.removeprefix("./"): member for member in source}
        if name == "busybox":
            program = "bin/busybox" if "bin/busybox" in members else "usr/bin/busybox"
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, "busybox")
                copy.write_bytes(source.extractfile(members[program]).read())
                copy.chmod(0o700)
                applets = set(output(copy, "--list").decode().split()) - {"busybox"}
            yield from (archives.symlink(f"bin/{applet}", f"/{program}") for applet in sorted(applets))
    # Later releases ship everything beneath /usr, and count on these links.
    for top in "lib", "lib64", *(() if name == "busybox" else ("bin",)):
        if top not in members and f"usr/{top}" in members:
            yield archives.symlink(top, f"usr/{top}")


if __name__ == "__main__":
    for name in PACKAGES:
        archive(name)
