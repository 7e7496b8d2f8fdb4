import json
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from isolate.cli import main
from tests.support import engines


class Audit:
    """Runs the command, in a directory of the test's own."""

    def write(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return name

    def run(self, *arguments, input=None):
        return CliRunner().invoke(main, ["audit", *arguments], input=input, catch_exceptions=False)

    def report(self, *arguments, input=None):
        result = self.run("--json", *arguments, input=input)
        assert result.exit_code in (0, 1), result.output
        report = json.loads(result.stdout)
        assert report["ok"] == (result.exit_code == 0) == (not report["findings"])
        assert all(finding["message"] and finding["fix"] for finding in report["findings"])
        return report

    def found(self, *arguments, without=()):
        """Each finding as "RULE PLACE"."""
        return sorted(
            f"{finding['rule']} {':'.join(str(part) for part in finding['place'].values() if part)}"
            for finding in self.report(*arguments)["findings"]
            if finding["rule"] not in without
        )

    def error(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 2, result.output
        return result.output


@pytest.fixture
def audit(tmp_path, monkeypatch):
    engines.hide_the_machines_own(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    return Audit()
