"""The read-back and `verify()` on cgroup v2, with AppArmor and an older Landlock."""

import json

import pytest

from .test_lab import lab

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]


def test_every_wall_holds_and_is_described():
    script = "python -m isolate describe --json --require cgroup; python -m isolate verify --all --json"
    done = lab("--env", "ISOLATE_ENGINE=none", "--", "sh", "-ec", script)
    assert done.returncode == 0, done.stdout + done.stderr
    description, comparison = map(json.loads, done.stdout.splitlines())
    memory = description["limits"]["memory"]
    assert (memory["mechanism"], memory["ceiling"]) == ("cgroup v2", memory["value"])
    assert description["mac"] == {"label": "unconfined", "enforced": False}
    assert "Landlock ABI 2" in description["not_covered"]["landlock"]
    assert {"landlock", "process", "gvisor"} <= comparison["backends"].keys()
