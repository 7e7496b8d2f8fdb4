"""Which backends work on this host, what the others lack, and which suits which threat."""

from __future__ import annotations

import platform
from typing import Any

import attrs

from .. import backends
from ..backends.selection import strongest
from ..backends.selection.starts import Start, try_starting
from ..describe.tables import as_text

VERSION = 1

# Each threat, and what a backend needs in order to suit it.
_THREATS = {
    "Mistakes, and an agent that was talked into something": "seccomp",
    "The same, with a file system, users and network of its own": "namespaces",
    "Strangers' code, which may attack the kernel": "own_kernel",
    "Hostile tenants side by side": "vm",
}


@attrs.frozen
class Diagnosis:
    """`starts` has the built-in backends, deepest first, and then any others."""

    starts: list[Start]

    @property
    def strongest(self) -> str | None:
        ranked = backends.names_by_depth()
        return next((s.backend for s in self.starts if s.works and s.backend in ranked), None)

    @property
    def advice(self) -> dict[str, list[str]]:
        """For each threat, the working backends that suit it, lightest first."""
        return {
            threat: [start.backend for start in reversed(self.starts) if layer in start.layers]
            for threat, layer in _THREATS.items()
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "host": _host(),
            "backends": {start.backend: attrs.asdict(start) for start in self.starts},
            "strongest": self.strongest,
            "advice": self.advice,
        }

    def _said_once(self, start: Start) -> str:
        first = next(other for other in self.starts if _explanation(other) == _explanation(start))
        return _explanation(start) if start.works or first is start else f"As for {first.backend}."

    def __str__(self) -> str:
        states = [(s.backend, "works" if s.works else "no", self._said_once(s)) for s in self.starts]
        advice = [(threat, ", ".join(names) or "none here") for threat, names in self.advice.items()]
        return "\n\n".join(
            [
                as_text([("backend", "starts", _host()), *states]),
                as_text([("against", "use"), *advice]),
                f'backend="strongest" is {self.strongest}.' if self.strongest else "No backend started.",
            ]
        )


def diagnose(deadline: float) -> Diagnosis:
    starts = list(try_starting(backends.names(), deadline))
    strongest.remember(starts)
    return Diagnosis(starts)


def _host() -> str:
    return f"{platform.system()} {platform.release()} on {platform.machine()}"


def _explanation(start: Start) -> str:
    if not start.works:
        return f"{start.cause}\nRemedy: {start.remedy}"
    held = ", ".join(f"{limit} by {mechanism}" for limit, mechanism in start.mechanisms.items())
    lines = [f"{start.kernel} kernel; {', '.join(start.layers)}", held]
    if "memory" in start.not_covered:
        lines.append("For a hard limit on memory, run under systemd or name a cgroup in ISOLATE_CGROUP.")
    return "\n".join(lines)
