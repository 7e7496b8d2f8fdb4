"""A made-up NVIDIA driver. Its GPUs are terminals of the test's own, so the host hears what they are sent."""

import contextlib
import ctypes
import os
import platform
import re
import select
import tempfile
from pathlib import Path

import pytest

from tests.host import plant
from tests.waiting import seconds

# By index. As on many real machines, the order on the bus is not that of the minor numbers.
BUSES, MINORS = ("0000:0a:00.0", "0000:3b:00.0", "0000:af:00.0"), (2, 0, 1)
LIBRARIES = f"usr/lib/{platform.machine()}-linux-gnu"
_VERSION = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build\nGCC 12.2.0 \n"
_INFORMATION = "Model: \t\t Made up\nBus Location: \t {}\nDevice Minor: \t {}\nGPU Excluded:\t No\n"


class Driver:
    def __init__(self, root, version):
        self.root, self.version, self.masters = root, version, []

    def heard(self, index):
        assert select.select([self.masters[index]], [], [], seconds(10))[0]
        return os.read(self.masters[index], 100).decode()


def version_for_gvisor():
    """One that the installed runsc supports, if it supports any."""
    from isolate.backends.gvisor.runsc import Runsc, locate

    return min(Runsc.find(None).nvidia_drivers if locate() else (), default="550.90.07")


@contextlib.contextmanager
def driver(version=None):
    """isolate finds it for as long as this lasts. It lies where a root caller's guest can read it too."""
    version = version or version_for_gvisor()
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))).resolve()
        root.chmod(0o755)
        found = Driver(root, version)
        files = {
            "proc/driver/nvidia/version": _VERSION.format(version),
            "sys/module/nvidia/initstate": "live\n",
            "usr/bin/nvidia-smi": "#!/bin/sh\necho made-up smi\n",
            f"{LIBRARIES}/libcuda.so.1.2.3": "of an earlier driver",
            f"{LIBRARIES}/libnvidia-ml.so.{version}": "of this one",
        }
        for bus, minor in zip(BUSES, MINORS, strict=True):
            files[f"proc/driver/nvidia/gpus/{bus}/information"] = _INFORMATION.format(bus, minor)
        plant(root, files)
        (root / "usr/bin/nvidia-smi").chmod(0o755)
        (root / LIBRARIES / f"libcuda.so.{version}").write_bytes(_library())
        (root / LIBRARIES / "libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{version}")
        (root / "dev").mkdir()
        # It answers an unknown ioctl with EINVAL, which tells that from a filter's ENOTTY.
        for name in "nvidiactl", "nvidia-uvm":
            (root / "dev" / name).symlink_to("/dev/random")
        for minor in MINORS:
            master, terminal = os.openpty()
            stack.callback(os.close, master)
            stack.callback(os.close, terminal)
            os.fchmod(terminal, 0o666)
            (root / f"dev/nvidia{minor}").symlink_to(os.ttyname(terminal))
            found.masters.append(master)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("ISOLATE_NVIDIA_ROOT", str(root))
        yield found


def _library():
    """One that the loader takes for libcuda: the host's libseccomp, under that name. It needs only libc."""
    ctypes.CDLL("libseccomp.so.2")
    path = re.search(r"/\S*libseccomp\.so\S*", Path("/proc/self/maps").read_text())[0]
    return Path(path).read_bytes().replace(b"libseccomp.so.2", b"libcuda.so.1\0\0\0")
