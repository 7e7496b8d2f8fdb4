"""The read-back and `verify()` on cgroup v2, with AppArmor and an older Landlock."""

import json

import pytest

from .test_lab import lab

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.lab
def test_the_process_wall_holds_and_is_described():
    script = "python -m isolate describe --json --require cgroup; python -m isolate verify --json"
    done = lab("--", "sh", "-ec", script)
    assert done.returncode == 0, done.stdout + done.stderr
    description, verification = map(json.loads, done.stdout.splitlines())
    memory = description["limits"]["memory"]
    assert (memory["mechanism"], memory["ceiling"]) == ("cgroup v2", memory["value"])
    assert description["mac"] == {"label": "unconfined", "enforced": False}
    assert "Landlock ABI 2" in description["not_covered"]["landlock"]
    assert (verification["backend"], verification["ok"]) == ("process", True)


@pytest.mark.lab_full
def test_every_wall_holds():
    """It takes about ten minutes under emulation."""
    command = "python", "-m", "isolate", "verify", "--all", "--json"
    done = lab(
        "--user",
        "--firecracker",
        "--memory=4096",
        "--timeout=1700",
        "--env=ISOLATE_ENGINE=none",
        "--",
        *command,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"landlock", "process", "gvisor", "firecracker"} <= json.loads(done.stdout)["backends"].keys()
