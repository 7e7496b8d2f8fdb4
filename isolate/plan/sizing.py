"""What programs read in order to size themselves, made to say what the limits are.

These are plain files, so they need no cgroup, and they enforce nothing. They tell the limit, not the use.
"""

from __future__ import annotations

import functools
import math
import os

from ..policy import Limits
from ..policy.limits import is_default
from .layout import Entry, Layout, Mask

MEMINFO = "/proc/meminfo"
ONLINE_CPUS = "/sys/devices/system/cpu/online"
CGROUP = "/sys/fs/cgroup"

_PERIOD = 100_000
# A program picks cgroup v2's names or v1's by what the host has.
_MEMORY_FILES = (
    "memory.max",
    "memory.high",
    "memory/memory.limit_in_bytes",
    "memory/memory.soft_limit_in_bytes",
)
_ALL = ("MemTotal", "MemFree", "MemAvailable", "CommitLimit")
_NONE = "Buffers Cached SwapCached Active Inactive SwapTotal SwapFree Shmem Slab SReclaimable Committed_AS"


def cores(limits: Limits) -> int | None:
    """The most cores that the code is to see."""
    return math.ceil(limits.cpus) if limits.cpus else None


def sizing_files(limits: Limits) -> dict[str, str]:
    """Each file's text, by its path. A limit that the host itself stays within has none."""
    files: dict[str, str] = {}
    if limits.cpus and limits.cpus < (os.cpu_count() or 1):
        last, quota = math.ceil(limits.cpus) - 1, max(round(limits.cpus * _PERIOD), 1)
        files |= {
            ONLINE_CPUS: f"0-{last}\n" if last else "0\n",
            f"{CGROUP}/cpu.max": f"{quota} {_PERIOD}\n",
            f"{CGROUP}/cpu/cpu.cfs_quota_us": f"{quota}\n",
            f"{CGROUP}/cpu/cpu.cfs_period_us": f"{_PERIOD}\n",
        }
    if memory := _memory(limits):
        files |= {f"{CGROUP}/{name}": f"{memory:d}\n" for name in _MEMORY_FILES}
        fields = dict.fromkeys(_ALL, memory // 1024) | dict.fromkeys(_NONE.split(), 0)
        files[MEMINFO] = "".join(f"{name + ':':<16}{size:>8} kB\n" for name, size in fields.items())
    return files


def sizing_entries(limits: Limits, beneath: str = "") -> list[Entry]:
    return [Entry(beneath + path, "file", text, 0o444) for path, text in sizing_files(limits).items()]


@functools.lru_cache(maxsize=16)
def sized(layout: Layout, limits: Limits) -> Layout:
    """For a sandbox on the host's kernel, which has no /sys but this."""
    files = {entry.path: entry for entry in sizing_entries(limits)}
    cover = [Mask(MEMINFO, is_directory=False)] if MEMINFO in files else []
    whole = Layout.of([*layout.entries, *layout.mounts, *files.values(), *cover])
    return Layout(tuple(files.get(entry.path, entry) for entry in whole.entries), whole.mounts)


def with_java_options(variables: dict[str, str], limits: Limits) -> dict[str, str]:
    """The JVM believes only a real cgroup mount. It echoes this on stderr, so a default sets none."""
    if is_default(limits.memory) or not (memory := _memory(limits)):
        return variables
    options = f"-XX:MaxRAM={memory:d} {variables.get('JAVA_TOOL_OPTIONS', '')}"
    return {**variables, "JAVA_TOOL_OPTIONS": options.strip()}


def _memory(limits: Limits) -> int | None:
    if limits.memory is None or not hasattr(os, "sysconf"):  # on Windows, the engine is elsewhere
        return limits.memory
    return limits.memory if limits.memory < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") else None
