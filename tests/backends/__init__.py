"""Tests of what is particular to one backend."""

import contextlib
import os

import pytest

from isolate import BackendUnavailableError, Sandbox


@contextlib.contextmanager
def skip_if_unavailable(name):
    """In CI, a missing backend is a failure instead."""
    try:
        yield
    except BackendUnavailableError as error:
        if os.environ.get("ISOLATE_TEST_REQUIRE_ALL"):
            raise
        pytest.skip(f"{name}: {error.cause}")


def require(backend):
    """Return `backend` if it starts here."""
    with skip_if_unavailable(backend), Sandbox(backend):
        return backend
