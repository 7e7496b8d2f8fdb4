"""What `describe()` returns, and how it reads."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import attrs

from .tables import Rows, Tabular, size_text

VERSION = 1

_SIZES = ("memory", "disk", "disk_bandwidth", "output")
_TIMES = ("timeout", "lifetime")
_MOST_PIDS = 12


@attrs.frozen(kw_only=True, repr=False)
class Description(Tabular):
    """What a running sandbox enforces. It prints as a table, and docs/checking.md explains each field.

    `sources` says where each field was read: on the "host", from the "guest" before any code ran, or from
    the "policy" as it was applied. Each limit and mount has a `source` of its own.
    """

    id: str
    backend: str
    image: str | None
    kernel: str
    host_pids: list[int]
    runtime: dict[str, Any] | None
    uid_map: list[list[int]]
    gid_map: list[list[int]]
    host_uid: int | None
    namespaces: dict[str, int]
    capabilities: list[str]
    no_new_privs: bool
    seccomp: dict[str, Any]
    landlock: dict[str, Any] | None
    mac: dict[str, Any]
    limits: dict[str, dict[str, Any]]
    storage: str
    mounts: list[dict[str, Any]]
    network: dict[str, Any]
    layers: list[str]
    not_covered: dict[str, str]
    sources: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON."""
        return {"version": VERSION, **copy.deepcopy(attrs.asdict(self, recurse=False))}

    def _rows(self) -> Rows:
        rows = [("", "seen by", f"sandbox {self.id}")]
        rows += ((name, self.sources.get(name, ""), text) for name, text in self._walls())
        rows += ((f"limits.{name}", row["source"], _limit(name, row)) for name, row in self.limits.items())
        rows.append(("storage", self.sources["storage"], self.storage))
        kinds: dict[tuple[str, str], list[str]] = {}
        for mount in self.mounts:
            if mount["granted"]:
                origin = f" from {mount['host_path']}" if mount["host_path"] else ""
                rows.append(("mount", mount["source"], f"{mount['path']}: {mount['mode']}{origin}"))
            else:
                kinds.setdefault((mount["mode"], mount["source"]), []).append(mount["path"])
        rows += ((f"system, {mode}", source, " ".join(paths)) for (mode, source), paths in kinds.items())
        rows.append(("network", self.sources["network"], _network(self.network)))
        rows.append(("layers", "", ", ".join(self.layers)))
        rows.append(
            ("not_covered", "", "\n".join(f"{key}: {text}" for key, text in self.not_covered.items()))
        )
        return rows

    def _walls(self) -> Iterator[tuple[str, str]]:
        yield "backend", self.backend
        if self.image:
            yield "image", self.image
        yield "kernel", self.kernel
        more = f" and {len(self.host_pids) - _MOST_PIDS} more" * (len(self.host_pids) > _MOST_PIDS)
        yield "host_pids", " ".join(map(str, self.host_pids[:_MOST_PIDS])) + more or "out of sight"
        if self.runtime:
            yield (
                "runtime",
                f"process {self.runtime['pid']}, {self.runtime['seccomp_filters']} seccomp filter(s)",
            )
        if self.host_uid is not None:
            yield "host_uid", str(self.host_uid)
        for name, extents in (("uid_map", self.uid_map), ("gid_map", self.gid_map)):
            spans = (
                f"{_span(inside, count)} is the host's {_span(host, count)}"
                for inside, host, count in extents
            )
            yield name, "\n".join(spans) or "none"
        yield "namespaces", " ".join(self.namespaces) or "none"
        yield "capabilities", " ".join(self.capabilities) or "none"
        yield "no_new_privs", "yes" if self.no_new_privs else "no"
        seccomp = self.seccomp
        state = "allow-list" if seccomp["active"] else "NOT ACTIVE"
        yield "seccomp", f"{seccomp['level']} {state}\nsha256 {seccomp['sha256']}"
        yield "landlock", f"ABI {self.landlock['abi']}" if self.landlock else "none"
        yield "mac", self.mac["label"] or "none"


def _span(first: int, count: int) -> str:
    return str(first) if count == 1 else f"{first}-{first + count - 1}"


def _limit(name: str, limit: dict[str, Any]) -> str:
    def amount(value: float) -> str:
        return size_text(value) if name in _SIZES else f"{value:g}{' s' * (name in _TIMES)}"

    if limit["value"] is None:
        return "none"
    text = f"{amount(limit['value'])}, by {limit['mechanism']}"
    return (
        text if limit["ceiling"] in (None, limit["value"]) else f"{text}; ceiling {amount(limit['ceiling'])}"
    )


def _network(network: dict[str, Any]) -> str:
    lines = [f"allowed: {' '.join(network['allow']) or 'nothing'}"]
    lines += (f"{name} is pinned to {address}" for name, address in network["hosts"].items())
    lines += (f"secret {name} goes to {' '.join(hosts)}" for name, hosts in network["secrets"].items())
    if network["plain_tcp"]:
        lines.append("names resolve, and plain TCP goes through the proxy")
    elif network["plain_tcp_lack"]:
        lines.append(f"no names or plain TCP, only the proxy: {network['plain_tcp_lack']}")
    if network["interfaces"] is not None:
        lines.append(f"interfaces: {' '.join(network['interfaces'])}")
    return "\n".join(lines)
