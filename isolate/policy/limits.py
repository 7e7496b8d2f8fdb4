"""Resource limits."""

from __future__ import annotations

import attrs

from . import values

_MIB = 1024 * 1024


class _Default(int):
    """Tells the default from the same number set on purpose, since only the latter earns a warning."""


_DEFAULT_MEMORY = _Default(2048 * _MIB)
_DEFAULT_PROCESSES = _Default(512)
_DEFAULT_DISK = _Default(1024 * _MIB)


def _memory(value: int | str | None) -> int | None:
    if isinstance(value, _Default):
        return value
    return values.or_none(values.size, "limits.memory", value, least=16 * _MIB)


def _cpus(value: float | str | None) -> float | None:
    return values.or_none(values.number, "limits.cpus", value)


def _processes(value: int | str | None) -> int | None:
    if isinstance(value, _Default):
        return value
    return values.or_none(values.count, "limits.processes", value)


def _disk(value: int | str) -> int:
    if isinstance(value, _Default):
        return value
    return values.size("limits.disk", value, least=256 * 1024)


def _disk_bandwidth(value: int | str | None) -> int | None:
    rate = value.strip().removesuffix("/s") if isinstance(value, str) else value
    return values.or_none(values.size, "limits.disk_bandwidth", rate, least=64 * 1024)


def _disk_iops(value: int | str | None) -> int | None:
    return values.or_none(values.count, "limits.disk_iops", value)


def _output(value: int | str) -> int:
    return values.size("limits.output", value)


def _timeout(value: float | str | None) -> float | None:
    return values.or_none(values.seconds, "limits.timeout", value)


def _lifetime(value: float | str | None) -> float | None:
    return values.or_none(values.seconds, "limits.lifetime", value)


@values.names_unknown_keywords
@attrs.frozen(kw_only=True)
class Limits:
    """How much a sandbox may use. Sizes are bytes or text such as "512MiB"; `None` lifts a limit.

    Attributes:
        memory: For all of its processes, and for the files that it holds in RAM.
        cpus: CPU cores' worth of time; may be a fraction.
        processes: Processes and threads at once.
        disk: All of its own files together. Mounts in "rw" mode are not counted.
        disk_bandwidth: Bytes a second, for files on disk.
        disk_iops: Reads or writes a second, for files on disk.
        output: What one call keeps of stdout, and of stderr: the head and the tail.
        timeout: Seconds for a call that names no timeout of its own.
        lifetime: Seconds from the start until the sandbox is destroyed.
    """

    memory: int | None = attrs.field(default=_DEFAULT_MEMORY, converter=_memory)
    cpus: float | None = attrs.field(default=None, converter=_cpus)
    processes: int | None = attrs.field(default=_DEFAULT_PROCESSES, converter=_processes)
    disk: int = attrs.field(default=_DEFAULT_DISK, converter=_disk)
    disk_bandwidth: int | None = attrs.field(default=None, converter=_disk_bandwidth)
    disk_iops: int | None = attrs.field(default=None, converter=_disk_iops)
    output: int = attrs.field(default=10 * _MIB, converter=_output)
    timeout: float | None = attrs.field(default=300, converter=_timeout)
    lifetime: float | None = attrs.field(default=None, converter=_lifetime)


def as_default(limit: int) -> int:
    """For a feature with defaults of its own."""
    return _Default(limit)


def is_default(limit: object) -> bool:
    return isinstance(limit, _Default)
