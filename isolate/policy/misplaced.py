"""Where a setting belongs, for someone who gave it in the wrong place, or by another tool's name."""

from __future__ import annotations

import re

# The settings that are not a policy's own: the field that holds them, its class, and its table in a file.
_NESTED = {
    ("limits=Limits({}=...)", "[limits]"): (
        "memory", "cpus", "processes", "disk", "disk_bandwidth", "disk_iops", "output", "timeout", "lifetime",
    ),
    ("network=Network({}=...)", "[network]"): ("allow", "hosts"),
    ("mounts=[Mount(..., {}=...)]", "[[mounts]]"): ("source", "target", "mode", "exclude", "readonly"),
}  # fmt: skip
_OF_THE_SANDBOX = ("backend", "image", "preload", "tools", "restore")
_OTHER_NAMES = {
    "memory": ("mem", "ram"),
    "cpus": ("cpu", "cores", "vcpus", "vcpu_count", "cpu_count"),
    "processes": ("pids", "procs", "threads"),
    "disk_iops": ("iops",),
    "timeout": ("time",),
    "lifetime": ("ttl",),
    "allow": ("allowed_hosts", "allowed_domains", "allow_hosts", "allowlist", "domains"),
    "mounts": ("volumes", "binds"),
    "env": ("environment", "envs", "env_vars"),
    "workdir": ("cwd", "working_dir", "working_directory"),
}
_MEANT = {other: name for name, others in _OTHER_NAMES.items() for other in others}
# As in max_memory, mem_limit and timeout_seconds.
_TRIMMINGS = re.compile(r"^max_|_(limit|[kmg]i?b|bytes|ms|s|secs?|seconds)$")


def meant(key: str) -> str:
    """Our name for the setting."""
    bare = _TRIMMINGS.sub("", key.strip().lower().replace("-", "_"))
    return _MEANT.get(bare, bare)


def advice(key: str, *, in_file: bool) -> str:
    """For a key at the top of a policy. Empty unless it belongs elsewhere."""
    name = meant(key)
    for (keyword, table), names in _NESTED.items():
        if name in names:
            return f"Put `{name}` in a {table} table." if in_file else f"Write {keyword.format(name)}."
    if name in _OF_THE_SANDBOX:
        return f"It is no part of a policy: pass it as Sandbox({name}=...)."
    return ""
