"""What `gpus` adds to a sandbox: device nodes, the driver's libraries and tools, and what they read."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from ..errors import PolicyError, UnsupportedError
from ..host import nvidia
from ..linux.idmap import is_privileged
from ..policy.policy import GpuChoice
from .layout import AnyMount, Bind, Entry, Mask
from .skeleton import PRIVATE

# A place of our own, so that nothing is mounted on a path that an image controls, and no ldconfig runs there.
DIRECTORY = f"{PRIVATE}/gpu"

_CONTROL_NODES = ("dev/nvidiactl", "dev/nvidia-uvm")
_OPTIONAL_NODE = "dev/nvidia-uvm-tools"
# The driver's libraries read these as they start. None changes while the driver is loaded.
_FACTS = (
    *(f"{nvidia.PROC}/{name}" for name in ("params", "version", "capabilities/mig/*")),
    *("proc/devices", "proc/sys/vm/mmap_min_addr"),
    *(
        f"sys/module/{module}/{name}"
        for module in ("nvidia", "nvidia_uvm")
        for name in ("initstate", "version")
    ),
    "sys/devices/system/memory/block_size_bytes",
)
_FACTS_OF_GPU = (
    *(f"{nvidia.PROC}/gpus/{{}}/{name}" for name in ("information", "numa_status")),
    *(f"sys/bus/pci/devices/{{}}/{name}" for name in ("numa_node", "local_cpus")),
)


@attrs.frozen
class Gpus:
    """The chosen GPUs and their driver.

    Attributes:
        indices: As the host's `nvidia-smi` counts.
        nodes: The devices, those that all GPUs share included.
        files: The host's path of each library and tool, by its name beneath `DIRECTORY`.
        facts: The text of files in /proc and /sys, by path.
        others: The directories in the host's /proc that tell of the other GPUs.
    """

    indices: tuple[int, ...]
    driver_version: str
    nodes: tuple[Bind, ...]
    files: Mapping[str, str]
    facts: Mapping[str, str]
    others: tuple[str, ...]

    @classmethod
    def of(cls, choice: GpuChoice) -> Gpus:
        driver = nvidia.Driver.find()
        root, present = driver.root, driver.gpus()
        if not present:
            raise UnsupportedError(
                f"gpus: the driver has no GPU with a node in {root / 'dev'}. Run `nvidia-smi` once, which "
                "makes them. In a container, pass the GPUs in first."
            )
        indices = tuple(range(len(present))) if choice == "all" else choice
        if absent := [str(index) for index in indices if index >= len(present)]:
            raise PolicyError(
                f"gpus: this host has no GPU {', '.join(absent)}. Choose from "
                f"{', '.join(map(str, range(len(present))))}, as `nvidia-smi -L` lists them."
            )
        chosen = [present[index] for index in indices]
        nodes = [*_CONTROL_NODES, *(gpu.node for gpu in chosen)]
        nodes += [_OPTIONAL_NODE] if (root / _OPTIONAL_NODE).exists() else []
        files = {f"lib/{name}": path for name, path in driver.libraries().items()}
        files |= {f"bin/{name}": path for name, path in driver.programs().items()}
        patterns = [*_FACTS, *(pattern.format(gpu.bus) for gpu in chosen for pattern in _FACTS_OF_GPU)]
        buses = {gpu.bus for gpu in chosen}
        return cls(
            indices,
            driver.version,
            tuple(_node(root, name) for name in nodes),
            {name: str(path) for name, path in sorted(files.items())},
            {
                f"/{path.relative_to(root)}": text
                for pattern in patterns
                for path in root.glob(pattern)
                if (text := nvidia.read(path)) is not None
            },
            tuple(str(path) for path in Path("/", nvidia.PROC).glob("gpus/*") if path.name not in buses),
        )

    def device_numbers(self) -> list[str]:
        """Of each node, as MAJOR:MINOR."""
        numbers = (os.stat(node.source).st_rdev for node in self.nodes)
        return [f"{os.major(number)}:{os.minor(number)}" for number in numbers]

    def driver_parts(self) -> Iterator[Entry | Bind]:
        """Each file is mounted once, and its other names are links."""
        mounted: dict[str, str] = {}
        for name, source in self.files.items():
            path = f"{DIRECTORY}/{name}"
            if mounted.setdefault(source, path) == path:
                yield Bind(path, source, is_directory=False)
            else:
                yield Entry(path, "link", mounted[source])

    def kernel_parts(self) -> Iterator[Entry | AnyMount]:
        """For a sandbox on the host's kernel. It has the real /proc, and no /sys."""
        yield from self.nodes
        yield from (Entry(p, "file", text, 0o444) for p, text in self.facts.items() if p.startswith("/sys/"))
        yield from map(Mask, self.others)


def _node(root: Path, name: str) -> Bind:
    path = root / name
    if not path.is_char_device():
        raise UnsupportedError(
            f"gpus: CUDA needs the device {path}, which is not there. Run `nvidia-modprobe -u -c=0` first."
        )
    if is_privileged():
        is_usable = not ~path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH)
    else:
        is_usable = os.access(path, os.R_OK | os.W_OK)
    if not is_usable:
        raise UnsupportedError(
            f"gpus: the sandbox's unprivileged user could not open {path}. Run as an ordinary user who may "
            "use it, or give it the mode 0666, which is the driver's default."
        )
    return Bind(f"/{name}", str(path.resolve()), is_directory=False, device=True)


def with_driver(variables: Mapping[str, str]) -> dict[str, str]:
    """The driver comes last on both paths, as it would in the loader's cache, so a newer CUDA can win."""
    searched = {"PATH": f"{DIRECTORY}/bin", "LD_LIBRARY_PATH": f"{DIRECTORY}/lib"}
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # or CUDA would count the fastest first, unlike nvidia-smi
        **variables,
        **{name: ":".join(filter(None, (variables.get(name), ours))) for name, ours in searched.items()},
    }
