"""The backends on what only the lab has: a KVM that works, cgroup v2, and Landlock ABI 2."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runner import CACHE
from tests.support import images

from .test_lab import CHECKOUT, RUN

HOURS = 4 * 3600
MACHINE = "tests/backends/test_firecracker.py"
WALLS = ["tests/conformance/test_limits.py", "tests/conformance/test_guards.py"]

pytestmark = pytest.mark.timeout(HOURS)


def pytest_in_lab(options, backend, *arguments):
    settings = {
        "ISOLATE_TEST_BACKENDS": backend,
        "ISOLATE_TEST_REQUIRE_ALL": 1,
        "ISOLATE_TEST_SLOWDOWN": 30,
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


def jailed_and_rootless(jailed, rootless):
    """Two machines side by side, since each uses one core. A first boot fills the cache for both."""
    subprocess.run([*RUN, "--firecracker", "--", "true"], cwd=CHECKOUT, check=True)
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(jailed, []), threads.submit(rootless, ["--user"])]
    return "".join(run.result() for run in runs)


@pytest.mark.lab
def test_every_method_on_firecracker_jailed_and_rootless_and_the_limits_and_guards_of_process():
    with_walls = [MACHINE, *WALLS, "-k", "not [firecracker"]
    assert "skipped" not in jailed_and_rootless(
        lambda who: pytest_in_lab(who, "firecracker", MACHINE),
        lambda who: pytest_in_lab(who, "process,firecracker", *with_walls),
    )


@pytest.mark.lab_full
def test_the_conformance_suite_on_firecracker_jailed_and_rootless():
    for name in images.PACKAGES:
        archives = images.archive(name).parent
    assert archives.is_relative_to(CACHE), "the lab finds only the images that `tests/run` builds as root"

    def suite(who):
        tests = "tests/backends/test_firecracker_failures.py", "tests/conformance"
        return pytest_in_lab([*who, f"--share={CACHE}"], "firecracker", *tests)

    jailed_and_rootless(suite, suite)


@pytest.mark.lab_full
def test_the_limits_and_guards_of_process_for_root():
    assert "skipped" not in pytest_in_lab([], "process", *WALLS)


@pytest.mark.lab_full
def test_setting_firecracker_up():
    assert "skipped" not in pytest_in_lab(
        [], "firecracker", "tests/cli/test_setup.py", "-k", "real_firecracker"
    )
