"""The backends on what only the lab has: a KVM that works, cgroup v2, and Landlock ABI 2."""

import subprocess

import pytest

from tests.support import images
from tools.runner import CACHE

from .test_lab import CHECKOUT, RUN

HOURS = 4 * 3600
MACHINE = "tests/backends/test_firecracker.py"
# Under emulation these take most of the time, so they are left to `tests/run --all`.
SLOW = ["test_the_outside", "test_copies", "test_verify"]
WALLS = ["tests/conformance/test_limits.py", "tests/conformance/test_guards.py"]

pytestmark = pytest.mark.timeout(HOURS)


def pytest_in_lab(options, backend, *arguments):
    settings = {
        "ISOLATE_TEST_BACKENDS": backend,
        "ISOLATE_TEST_REQUIRE_ALL": 1,
        "ISOLATE_TEST_SLOWDOWN": 30,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
        "PYTEST_PLUGINS": "pytest_timeout",
    }
    options = [*options, "--firecracker", "--memory=6144", f"--timeout={HOURS}"]
    options += (f"--env={name}={value}" for name, value in settings.items())
    command = [*RUN, *options, "--", "python", "-m", "pytest", "-v", "--timeout=1800", "--durations=20"]
    lines = []
    with subprocess.Popen([*command, *arguments], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as lab:
        for line in lab.stdout:  # as they come, so that `-s` shows how far an hour's run has got
            print(f"{'user' if '--user' in options else 'root'} > {line}", end="", flush=True)
            lines.append(line)
    assert lab.returncode == 0
    return "".join(lines)


@pytest.mark.lab
@pytest.mark.lab_in_ci
def test_firecracker_jailed(pytestconfig):
    left_out = [f"--deselect={MACHINE}::{name}" for name in SLOW if pytestconfig.option.mode == "ci"]
    assert "skipped" not in pytest_in_lab([], "firecracker", MACHINE, *left_out)


@pytest.mark.lab
def test_firecracker_rootless_and_the_limits_and_guards_of_process():
    tests = [MACHINE, *WALLS, "-k", "not [firecracker"]
    assert "skipped" not in pytest_in_lab(["--user"], "process,firecracker", *tests)


@pytest.mark.lab_full
def test_the_limits_and_guards_of_process_for_root():
    assert "skipped" not in pytest_in_lab([], "process", *WALLS)


@pytest.mark.lab_full
def test_setting_firecracker_up():
    assert "skipped" not in pytest_in_lab(
        [], "firecracker", "tests/cli/test_setup.py", "-k", "real_firecracker"
    )


@pytest.mark.lab_full
@pytest.mark.parametrize("user", [[], ["--user"]], ids=["jailed", "rootless"])
def test_the_conformance_suite_on_firecracker(user):
    for name in images.PACKAGES:
        archives = images.archive(name).parent
    assert archives.is_relative_to(CACHE), "the lab finds only the images that `tests/run` builds as root"
    pytest_in_lab(
        [*user, f"--share={CACHE}"],
        "firecracker",
        "tests/backends/test_firecracker_failures.py",
        "tests/conformance",
    )
