"""`gpus` through nvproxy, with which gVisor checks each call to NVIDIA's driver and passes it on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import UnsupportedError

if TYPE_CHECKING:
    from ...plan.gpus import Gpus
    from .runsc import Runsc

_MAJOR = 195
# gVisor picks the major number of nvidia-uvm itself. The guest's nvidia-uvm-tools would lead nowhere.
_SHARED = {"/dev/nvidiactl": (_MAJOR, 255), "/dev/nvidia-uvm": (0, 0)}


def flags(runsc: Runsc, gpus: Gpus) -> list[str]:
    """nvproxy knows the calls of some releases of the driver, and has to be told of the very one."""
    supported = sorted(runsc.nvidia_drivers, key=_numbers)
    if not supported:
        raise UnsupportedError(
            f"gpus: {runsc.path} lists no NVIDIA driver that it supports. Run `isolate setup gvisor` for a "
            "newer one, or use backend='process'."
        )
    if _numbers(gpus.driver_version) not in map(_numbers, supported):
        raise UnsupportedError(
            f"gpus: {runsc.path} does not support the NVIDIA driver {gpus.driver_version}, only "
            f"{', '.join(supported)}. Install one of those or another runsc, or use backend='process'."
        )
    return ["--nvproxy=true", f"--nvproxy-driver-version={gpus.driver_version}"]


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def devices(gpus: Gpus) -> list[dict[str, Any]]:
    """For the OCI bundle. runsc looks for the host's at the same paths, where it has only these."""
    numbers = dict(_SHARED)
    for node in gpus.nodes:
        if (minor := node.path.removeprefix("/dev/nvidia")).isdecimal():
            numbers[node.path] = _MAJOR, int(minor)
    return [
        {"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666}
        for path, (major, minor) in numbers.items()
    ]
