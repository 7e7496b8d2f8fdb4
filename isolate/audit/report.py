"""What an audit found, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, get_args

import attrs

from ..formats.place import Place, one_line

Kind = Literal["dockerfile", "compose", "kubernetes", "container"]
Severity = Literal["high", "medium", "low"]
Rule = Literal[
    "root",
    "privileged",
    "capability",
    "engine-socket",
    "host-path",
    "host-namespace",
    "seccomp",
    "mac",
    "limit",
    "undetermined",
]
_FORMAT_VERSION = 1


@attrs.frozen
class Finding:
    rule: Rule
    severity: Severity
    subject: str
    place: Place
    message: str
    fix: str


@attrs.frozen
class Note:
    """Something that the audit assumed, or could not see."""

    place: Place
    message: str


@attrs.define
class Report:
    kind: Kind
    target: str
    # Ordered sets, since a line that is shared through an anchor is met again and again.
    _findings: dict[Finding, None] = attrs.field(factory=dict, init=False)
    _notes: dict[Note, None] = attrs.field(factory=dict, init=False)

    def add(self, finding: Finding) -> None:
        self._findings[finding] = None

    def note(self, place: Place, message: str) -> None:
        self._notes[Note(place, message)] = None

    @property
    def findings(self) -> list[Finding]:
        return sorted(self._findings, key=lambda finding: get_args(Severity).index(finding.severity))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "kind": self.kind,
            "target": self.target,
            "ok": not self._findings,
            "findings": [attrs.asdict(finding) for finding in self.findings],
            "notes": [attrs.asdict(note) for note in self._notes],
        }

    def to_text(self) -> str:
        return "\n".join(map(one_line, self._lines()))

    def _lines(self) -> Iterator[str]:
        for finding in self.findings:
            yield f"{finding.place}: {finding.severity}: {finding.subject} [{finding.rule}]"
            yield f"    {finding.message}"
            yield f"    Fix: {finding.fix}"
        for note in self._notes:
            yield f"{note.place}: note: {note.message}"
        count = len(self._findings)
        yield f"{count or 'No'} finding{'' if count == 1 else 's'} in {self.target}."
