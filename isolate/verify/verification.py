"""What `verify()` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from ..describe.tables import Rows, Tabular

VERSION = 1


@attrs.frozen
class Check:
    """One check of `verify()`. `judged_by` is "guest" if only a probe could tell the outcome."""

    name: str
    passed: bool
    detail: str
    judged_by: Literal["host", "guest"] = "host"


@attrs.frozen(repr=False)
class Verification(Tabular):
    """What `verify()` found. It prints as a table. `skipped` has what could not be checked, with why."""

    backend: str
    checks: tuple[Check, ...]
    skipped: Mapping[str, str]

    @property
    def ok(self) -> bool:
        """Whether every check that was made passed."""
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON."""
        parts = {"checks": list(map(attrs.asdict, self.checks)), "skipped": dict(self.skipped)}
        return {"version": VERSION, "backend": self.backend, "ok": self.ok, **parts}

    def _rows(self) -> Rows:
        passed = sum(check.passed for check in self.checks)
        return [
            (self.backend, verdict(self.ok), "judged by", f"{passed} of {len(self.checks)} checks passed"),
            *((check.name, verdict(check.passed), check.judged_by, check.detail) for check in self.checks),
            *((name, "skipped", "", why) for name, why in self.skipped.items()),
        ]


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"
