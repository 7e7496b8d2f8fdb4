"""`verify()` passes on every backend. That each of its checks can fail is shown in tests/verify."""

import json
import tempfile

import pytest

from isolate import Limits, UnsupportedError
from tests import host
from tests.waiting import eventually


@pytest.mark.unless_different("root_files")
def test_every_check_passes_and_leaves_nothing(make, tmp_path_factory, monkeypatch):
    try:
        sb = make(allow_root=True, syscalls="strict", limits=Limits(output=100))
    except UnsupportedError:
        sb = make(syscalls="strict", limits=Limits(output=100))
    sb.run("kept = 42")
    temporary, earlier = tmp_path_factory.mktemp("t"), host.descendants()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    report = sb.verify()
    assert report.ok, report
    names = {check.name for check in report.checks}
    assert {"host files", "signals", "another sandbox", "system calls", "limits.memory"} <= names
    assert ("host files, as root" in names) == sb.policy.allow_root
    assert sb.run("kept").value == 42
    assert not sb.changes().added
    assert list(temporary.iterdir()) == []
    ours = set(sb.describe().host_pids)
    assert eventually(lambda: host.descendants() <= earlier | ours)

    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert plain["ok"] is True
    assert {check["name"] for check in plain["checks"] if check["passed"]} == names
    assert all("limits.memory" in shown for shown in (str(report), report._repr_html_()))
