"""`verify()` on every backend, side by side."""

from __future__ import annotations

from typing import Any

import attrs

from .. import backends
from ..describe.start_check import WallError
from ..describe.tables import as_text
from ..errors import BackendUnavailableError, SandboxError, UnsupportedError
from ..handles.sandbox import Sandbox
from ..verify.verification import VERSION, Check, Verification, verdict


@attrs.frozen
class Comparison:
    """`unavailable` has the backends that do not start here, or refuse the policy, each with why."""

    reports: list[Verification]
    unavailable: dict[str, str]

    @property
    def ok(self) -> bool:
        return bool(self.reports) and all(self.reports)

    def to_dict(self) -> dict[str, Any]:
        reports = {report.backend: report.to_dict() for report in self.reports}
        return {"version": VERSION, "ok": self.ok, "backends": reports, "unavailable": self.unavailable}

    def __str__(self) -> str:
        columns = [
            {check.name: verdict(check.passed) for check in report.checks}
            | dict.fromkeys(report.skipped, "skipped")
            for report in self.reports
        ]
        names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
        rows = [("check", *(report.backend for report in self.reports))]
        rows += ((name, *(column.get(name, "") for column in columns)) for name in names)
        notes = [(name, f"unavailable: {why}") for name, why in self.unavailable.items()]
        for report in self.reports:
            notes += ((report.backend, f"{c.name} FAILED: {c.detail}") for c in report.checks if not c.passed)
            notes += ((report.backend, f"{name} skipped: {why}") for name, why in report.skipped.items())
        tables = [rows] * bool(self.reports) + [[("backend", "note"), *notes]] * bool(notes)
        return "\n\n".join(map(as_text, tables))


def compare(**arguments: Any) -> Comparison:
    """One after another, since a busy host would blur the checks of time."""
    comparison = Comparison([], {})
    for name in reversed(backends.names()):
        try:
            with Sandbox(name, **arguments) as sandbox:
                comparison.reports.append(_verify(sandbox))
        except WallError as error:
            comparison.reports.append(Verification(name, (Check("read-back", False, error.cause),), {}))
        except (BackendUnavailableError, UnsupportedError) as error:
            comparison.unavailable[name] = str(error)
    return comparison


def _verify(sandbox: Sandbox) -> Verification:
    """Once it has started, an error is a failure, and no reason to leave it out."""
    try:
        return sandbox.verify()
    except SandboxError as error:
        return Verification(sandbox.backend, (Check("verify", False, str(error)),), {})
