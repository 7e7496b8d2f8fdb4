"""The guest's first steps: BusyBox loads the drivers, stacks the disks, and starts Python on them."""

from __future__ import annotations

import os
import shlex
import shutil
import stat
import string
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import BackendUnavailableError
from ...plan.host import SYSTEM_PATH
from ..support.downloaded import find_installed
from . import cache, contents
from .cpio import Archive
from .init import LACKS

# What the script says on the console as it begins.
BOOTED = "isolate: booted"


def device(index: int) -> str:
    """Where the guest finds the drive that was attached in this place."""
    return f"/dev/vd{string.ascii_lowercase[index]}"


def build(
    drivers: Sequence[Path], layers: int, command: Sequence[str], environment: Mapping[str, str], stdin: bytes
) -> bytes:
    """An initramfs that runs `command` as PID 1, on the first `layers` drives."""
    places = [f"/layer{index}" for index in range(layers)]
    mounts = (f"need squashfs mount -t squashfs -o ro {device(n)} {place}" for n, place in enumerate(places))
    variables = shlex.join(f"{name}={value}" for name, value in environment.items())
    # The small upper layer only takes the mount points that the disks lack.
    stack = f"lowerdir={':'.join(reversed(places))},upperdir=/root/upper,workdir=/root/work"
    script = f"""#!/busybox sh
echo {BOOTED}
need() {{ what=$1; shift; /busybox "$@" || {{ echo "{LACKS} $what"; /busybox reboot -f; }}; }}
for driver in /drivers/*; do [ ! -e $driver ] || need "a match for the module $driver" insmod $driver; done
for driver in /optional/*; do [ ! -e $driver ] || /busybox insmod $driver 2>&-; done
need devtmpfs mount -t devtmpfs dev /dev
[ -e {device(0)} ] || need "virtio_mmio or virtio_blk" false
need tmpfs mount -t tmpfs -o mode=755,size=16m top /root
/busybox mkdir -p /new /root/upper/dev /root/work {" ".join(places)}
{"; ".join(mounts)}
need overlay mount -t overlay -o {stack} overlay /new
/busybox mount -o move /dev /new/dev
exec /busybox env -i {variables} /busybox switch_root /new {shlex.join(command)} < /input
"""
    archive = Archive()
    archive.add("init", os.fsencode(script))
    archive.add("input", stdin)
    for directory in ("dev", "root"):
        archive.add(directory, b"", stat.S_IFDIR | 0o755)
    return b"".join([*(path.read_bytes() for path in (shell(), *drivers)), archive.to_bytes()])


def find_busybox() -> str | None:
    return find_installed("busybox") or shutil.which("busybox") or shutil.which("busybox", path=SYSTEM_PATH)


def shell() -> Path:
    """The part of the initramfs that holds BusyBox, with its libraries if it has any."""
    program = find_busybox()
    if program is None:
        raise BackendUnavailableError(
            "The firecracker backend needs BusyBox to start its guest, and it is not on PATH.",
            "Run `isolate setup firecracker`, or install the package busybox.",
        )
    program = os.path.realpath(program)
    status = os.stat(program)
    name, state = cache.name_for("shell", program), [f"{status.st_size} {status.st_mtime_ns}"]
    record = cache.load(name)
    if record is None or record.facts["state"] != state:
        archive = Archive()
        for path in (program, *sorted(contents.libraries([program]))):
            archive.add("busybox" if path == program else path[1:], Path(path).read_bytes())
        with cache.building():
            writers = {"shell": lambda path: path.write_bytes(archive.to_bytes())}
            record = cache.save(name, [program], writers, {"state": state})
    return record.path("shell")
