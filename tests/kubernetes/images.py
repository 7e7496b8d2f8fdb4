"""The images that the node in the lab runs. They are built out here, where that is quick."""

import io
import socket
import ssl
import subprocess
import urllib.parse

import isolate
from isolate.images.oci_archive import export
from tests.host import CHECKOUT
from tools.lab import debian, environment, firecracker
from tools.runner import cached
from tools.runner.fresh import APT_SETTINGS
from tools.runner.packages import output

PAUSE, SERVER, FIRECRACKER = (f"localhost/{name}:test" for name in ("pause", "isolate", "firecracker"))


def mirror():
    """The host's own mirror of Debian."""
    wanted = ("Origin: Debian", "Label: Debian", "Identifier: Packages")
    return output("apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted).split()[0]


def bootstrap(release, target, *options):
    settings = (f"--aptopt={line}" for line in output("apt-config", "dump", *APT_SETTINGS).splitlines())
    command = ["mmdebstrap", "--quiet", *settings, *options, release, target]
    subprocess.run([*command, f"deb {mirror()} {release} main"], check=True)


def _make_base(folder):
    """It stands in for debian:13-slim, and its pip trusts the certificates that the host does."""
    folder.mkdir()
    bootstrap(
        "trixie",
        folder / "root.tar",
        "--variant=minbase",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")),
        f"--customize-hook=upload {ssl.get_default_verify_paths().cafile} /etc/host.pem",
        """--customize-hook=printf '[global]\\ncert = /etc/host.pem\\n' > "$1/etc/pip.conf" """,
    )


def _network():
    """A mirror may have a private address."""
    return isolate.Network(["*", socket.gethostbyname(urllib.parse.urlsplit(mirror()).hostname)])


def _from_text(context, text, **options):
    return isolate.build(context, dockerfile=io.StringIO(text), **options)


def build(folder):
    """Write their archives there."""
    busybox = next(debian.unpacked("busybox-static").rglob("bin/busybox"))
    pause = 'FROM scratch\nCOPY busybox /\nUSER 65535\nENTRYPOINT ["/busybox", "sleep", "inf"]'
    _from_text(busybox.parent, pause, tag=PAUSE)
    with cached("server-base", "trixie", _make_base) as made:
        _from_text(made, "FROM scratch\nADD root.tar /", tag="localhost/debian:13")
    vmm = firecracker.release(environment.find_interpreter(None))
    options = {
        "dockerfile": "deploy/Dockerfile",
        "args": {"BASE": "localhost/debian:13"},
        "network": _network(),
    }
    isolate.build(CHECKOUT, tag=SERVER, **options)
    isolate.build(CHECKOUT, tag=FIRECRACKER, target="firecracker", contexts={"vmm": vmm}, **options)
    for number, name in enumerate((PAUSE, SERVER, FIRECRACKER)):
        export(name, folder / f"{number}.tar")
