"""NVIDIA's driver on this host, looked for where NVIDIA's container toolkit looks. None of it is run."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import attrs

from ..errors import UnsupportedError

PROC = "proc/driver/nvidia"

_LIBRARY_DIRECTORIES = (
    *(f"{top}/lib64" for top in ("usr", ".", "usr/local/nvidia")),
    *(
        f"{top}/lib/{platform.machine()}-linux-gnu{beneath}"
        for top in ("usr", ".")
        for beneath in ("", "/nvidia/current")
    ),
    "usr/lib",
)
_PROGRAM_DIRECTORIES = ("usr/local/bin", "usr/bin", "bin", "usr/local/nvidia/bin")
# The toolkit also brings daemons and their sockets, through which code would reach other users of the GPU.
_PROGRAMS = ("nvidia-smi", "nvidia-debugdump")


@attrs.frozen
class Gpu:
    bus: str
    minor: int

    @property
    def node(self) -> str:
        return f"dev/nvidia{self.minor}"


@attrs.frozen
class Driver:
    """`root` is what its paths are relative to, and `version` is the loaded module's."""

    root: Path
    version: str

    @classmethod
    def find(cls) -> Driver:
        root = Path(os.environ.get("ISOLATE_NVIDIA_ROOT") or "/").absolute()
        told = root / PROC / "version"
        if not (version := re.search(r"^NVRM version:.*?\s(\d+\.\d+(\.\d+)?)\s", read(told) or "", re.M)):
            raise UnsupportedError(
                f"gpus: no NVIDIA driver is loaded, since {told} tells no version. Install the driver, and "
                "check that `nvidia-smi` works here."
            )
        return cls(root, version[1])

    def gpus(self) -> list[Gpu]:
        """In the order of `nvidia-smi`, which counts those that have a node, by their place on the bus."""
        found = []
        for path in (self.root / PROC).glob("gpus/*/information"):
            fields = dict(re.findall(r"^([^:\n]+):[ \t]*(.*)$", read(path) or "", re.M))
            minor = fields.get("Device Minor", "")
            if minor.isdecimal() and fields.get("GPU Excluded") != "Yes":
                found.append(Gpu(path.parent.name, int(minor)))
        present = (gpu for gpu in found if (self.root / gpu.node).is_char_device())
        # The first part of an address, its domain, may have more than four digits.
        return sorted(present, key=lambda gpu: (len(gpu.bus), gpu.bus))

    def libraries(self) -> dict[str, Path]:
        """Each file, by every name that the loader may be asked for."""
        cuda = f"libcuda.so.{self.version}"
        holders = (path for path in self._library_directories() if (path / cuda).is_file())
        if (directory := next(holders, None)) is None:
            raise UnsupportedError(
                f"gpus: the loaded driver is {self.version}, and no library directory beneath {self.root} "
                f"has {cuda}. Install the driver's compute libraries, or reboot if it was just upgraded."
            )
        # Debian keeps those that CUDA loads by their full names apart from the rest.
        places = [directory]
        if directory.match("nvidia/current"):
            places.append(directory.parent.parent)
        patterns = f"lib*.so.{self.version}", "libnvidia-nvvm70.so.*"
        files = {
            path.resolve()
            for place in places
            for pattern in patterns
            for path in place.glob(pattern)
            if path.is_file()
        }
        names = {path.name: path for path in files}
        for link in (path for place in places for path in place.glob("lib*.so*")):
            if link.is_symlink() and (target := Path(os.path.realpath(link))) in files:
                names[link.name] = target
        return dict.fromkeys(("libcuda.so", "libcuda.so.1"), (directory / cuda).resolve()) | names

    def _library_directories(self) -> Iterator[Path]:
        yield from (self.root / directory for directory in _LIBRARY_DIRECTORIES)
        if ldconfig := shutil.which("ldconfig", path="/usr/sbin:/sbin:/usr/bin"):
            command = [ldconfig, "-p", "-C", str(self.root / "etc/ld.so.cache")]
            listing = os.fsdecode(subprocess.run(command, capture_output=True, check=False).stdout)
            for path in re.findall(r"^\slibcuda\.so\.1 \(.*64.*\) => /(.+)$", listing, re.M):
                yield (self.root / path).resolve().parent

    def programs(self) -> dict[str, Path]:
        search = os.pathsep.join(str(self.root / directory) for directory in _PROGRAM_DIRECTORIES)
        return {name: Path(path).resolve() for name in _PROGRAMS if (path := shutil.which(name, path=search))}


def read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return None
