"""Finding the programs that tests need."""

import os
import shutil

import pytest

from tools.runner import DAEMON_PATH


def require(name):
    """The program's path. Without it the test is skipped, or fails where everything must be present."""
    if path := shutil.which(name, path=DAEMON_PATH):
        return path
    stop = pytest.fail if os.environ.get("ISOLATE_TEST_REQUIRE_ALL") else pytest.skip
    return stop(f"{name} is not installed; tests/run installs it")
