"""A small image with owners and set-id programs: BusyBox, and this machine's cat and git."""

import contextlib
import functools
import os
import re
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path

from isolate.images import inventory

from . import archives, images

APP, STAFF, DB = 1234, 50, 70
SECRET = "for root alone"
# Effective, in the attribute's second revision.
_DAC_OVERRIDE = struct.pack("<5I", 0x02000001, 1 << 1, 0, 0, 0)


def owned(entry, uid, gid=None):
    entry[0].uid, entry[0].gid = uid, uid if gid is None else gid
    return entry


def _capable(entry):
    entry[0].pax_headers = {"SCHILY.xattr.security.capability": _DAC_OVERRIDE.decode()}
    return entry


@functools.cache
def _layers():
    with tarfile.open(images.archive("busybox", "docker")) as saved:
        busybox = [saved.extractfile(f"{number}/layer.tar").read() for number in (0, 1)]
    cat, git = shutil.which("cat"), shutil.which("git")
    libraries = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", cat, git], text=True)))
    reader = Path(cat).read_bytes()  # BusyBox gives up its privileges
    accounts = (
        f"root:x:0:0::/root:/bin/sh\napp:x:{APP}:{STAFF}::/home/app:/bin/sh\ndb:x:{DB}:{DB}::/:/bin/sh\n"
    )
    own = archives.tar(
        *(archives.file(path, Path(path).read_bytes(), 0o755) for path in sorted(libraries)),
        archives.file("bin/git", Path(git).read_bytes(), 0o755),
        archives.file("opt/set-uid/cat", reader, 0o4755),
        _capable(archives.file("opt/capable/cat", reader, 0o755)),
        archives.file("etc/passwd", accounts.encode()),
        archives.file("etc/group", f"root:x:0:\nstaff:x:{STAFF}:\ndb:x:{DB}:app\n".encode()),
        archives.file("etc/secret", SECRET.encode(), 0o600),
        owned(archives.file("tmp/left", b"by the build"), DB),
        owned(archives.directory("var/db", 0o2750), DB),
        owned(archives.file("var/db/rows", b"1\n", 0o640), DB),
        archives.hardlink("var/db/alias", "var/db/rows"),
        owned(archives.symlink("var/db/link", "rows"), DB),
        *(owned(archives.directory(path), APP, STAFF) for path in ("home/app", "srv/app", "srv/app/src")),
        owned(archives.directory("srv/app/src/inner", 0o750), APP, DB),
        *(owned(archives.file(f"srv/app/{name}", b"text"), APP, STAFF) for name in ("a", "b", "src/inner/c")),
        archives.symlink("app", "/srv/app"),
    )
    return (*busybox, own)


def archive(folder, *more, **config):
    """`more` are the entries of a last layer. `config` has USER and its like, by their JSON names."""
    layers = [*_layers(), archives.tar(*more)]
    files = archives.oci_files(layers, compress=bytes, config={"Env": [images.PATH], **config})
    return archives.write(Path(folder, f"built-{os.urandom(4).hex()}.tar"), files)


@contextlib.contextmanager
def cache(folder, patch):
    """An image cache of the test's own. What subordinate ids own in it, pytest could not remove."""
    if "ISOLATE_CACHE" in os.environ:
        yield Path(os.environ["ISOLATE_CACHE"])
        return
    patch.setenv("ISOLATE_CACHE", str(folder))
    try:
        yield folder
    finally:
        inventory.prune()
