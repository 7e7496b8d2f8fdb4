"""The example of a third party's backend. `tests/run -s bubblewrap` installs it, and runs the whole suite."""

import os
import subprocess
import sys
import tomllib

import pytest

from isolate import BackendUnavailableError, Mount, Sandbox, UnsupportedError
from tests import census
from tests.host import CHECKOUT, plant

EXAMPLE = CHECKOUT / "examples/bubblewrap"
QUICK = [
    "test_guards.py",
    "test_hardening.py",
    "test_lifetime.py::test_nothing_outlives_an_owner_that_is_killed",
    "test_lifetime.py::test_it_outlives_the_thread_that_made_it",
    "test_lifetime.py::test_close_ends_calls_under_way_and_may_be_repeated",
    "test_mounts.py::test_the_three_modes_for_trees_and_single_files",
    "test_policy.py",
]
ordinary_user = pytest.mark.skipif(os.geteuid() == 0, reason="the example refuses root")


@pytest.fixture(autouse=True)
def _registered(tmp_path_factory, monkeypatch):
    """As an install would register it, but for this test alone."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = (f"[{group}]\n{name}={value}\n" for group in groups for name, value in groups[group].items())
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: example\nVersion: 1\n",
        "entry_points.txt": "".join(lines),
    }
    site = plant(tmp_path_factory.mktemp("site") / "example-1.dist-info", files).parent
    monkeypatch.setenv("PYTHONPATH", f"{site}:{EXAMPLE}")
    for folder in (site, EXAMPLE):
        monkeypatch.syspath_prepend(folder)


@ordinary_user
def test_it_passes_a_part_of_the_conformance_suite():
    tests = (f"tests/conformance/{name}" for name in QUICK)
    env = {**os.environ, "ISOLATE_TEST_BACKENDS": "bubblewrap", "ISOLATE_TEST_REQUIRE_ALL": "1"}
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(argv, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@ordinary_user
def test_what_cannot_start_or_be_honoured_is_named(tmp_path):
    from isolate_bubblewrap import Bubblewrap

    failing = plant(tmp_path, {"bwrap": "#!/bin/sh\necho out of order >&2"}) / "bwrap"
    failing.chmod(0o755)
    descriptors = census.descriptors()
    with pytest.raises(BackendUnavailableError, match=r"did not start the agent\. out of order"):
        Sandbox(Bubblewrap(str(failing))).run("1")
    assert census.descriptors() <= descriptors
    with pytest.raises(UnsupportedError, match=r"^mounts: /etc/mine is in /etc"):
        Sandbox("bubblewrap", mounts=[Mount(tmp_path, "/etc/mine")]).run("1")


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")
def test_root_is_refused():
    with pytest.raises(BackendUnavailableError, match="ordinary user"):
        Sandbox("bubblewrap").run("1")
