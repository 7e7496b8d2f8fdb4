"""What became of each test, over all the sessions of a run. It is also the pytest plugin that records it."""

import collections
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# It names the file to which a session appends.
VARIABLE = "ISOLATE_TEST_TALLY"


class Outcome(NamedTuple):
    kind: str  # "passed", "failed" or "skipped"
    name: str
    reason: str = ""


def read(path: Path) -> list[Outcome]:
    return [Outcome(*json.loads(line)) for line in path.read_text().splitlines()]


def record(path: Path, outcome: Outcome) -> None:
    with path.open("a") as file:
        print(json.dumps(outcome), file=file)


def summary(jobs: dict[str, list[Outcome]]) -> list[str]:
    """A test that one user skips and the other runs is no skip."""
    counts, reasons, failures = collections.Counter(), collections.Counter(), []
    for job, outcomes in jobs.items():
        ran = {name for kind, name, _ in outcomes if kind != "skipped"}
        reasons.update({name: why for kind, name, why in outcomes if name not in ran}.values())
        counts.update(kind for kind, _, _ in outcomes)
        failures += (f"  {job}: {name}" for kind, name, _ in outcomes if kind == "failed")
    return [
        *_titled("Skipped:", (f"{count:6} {reason}" for reason, count in reasons.most_common())),
        *_titled("Failed:", failures),
        f"{counts['passed']} passed, {counts['failed']} failed, {reasons.total()} skipped",
    ]


def _titled(title: str, lines: Iterable[str]) -> list[str]:
    return [title, *found] if (found := list(lines)) else []


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._under_way: dict[str, Outcome] = {}

    def pytest_collectreport(self, report) -> None:
        if not report.passed:
            record(self.path, _outcome(report))

    def pytest_runtest_logreport(self, report) -> None:
        """A test has a report for its set-up, its call and its teardown, and counts once."""
        earlier = self._under_way.get(report.nodeid)
        if not earlier or report.failed or earlier.kind == "passed":
            self._under_way[report.nodeid] = _outcome(report)
        if report.when not in ("setup", "call"):
            record(self.path, self._under_way.pop(report.nodeid))


def _outcome(report) -> Outcome:
    if not report.skipped:
        return Outcome(report.outcome, report.nodeid)
    if hasattr(report, "wasxfail"):
        return Outcome("skipped", report.nodeid, f"expected to fail: {report.wasxfail}")
    return Outcome("skipped", report.nodeid, report.longrepr[2].removeprefix("Skipped: "))


def pytest_configure(config) -> None:
    # Taken away, so that neither xdist's workers nor a pytest that a test starts count too.
    if path := os.environ.pop(VARIABLE, None):
        config.pluginmanager.register(Recorder(Path(path)), "tally")
