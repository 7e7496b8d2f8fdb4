import contextlib
import os

import pytest

from isolate import BackendUnavailableError, Sandbox
from tests.conformance import targets


@pytest.fixture(scope="session", params=targets.chosen())
def backend(request):
    """What to pass as `backend=`, once for each backend under test."""
    with contextlib.ExitStack() as stack:
        try:
            chosen = stack.enter_context(targets.prepare(request.param))
            with Sandbox(chosen):
                pass
        except BackendUnavailableError as error:
            if os.environ.get("ISOLATE_TEST_REQUIRE_ALL"):
                raise
            pytest.skip(f"{request.param}: {error.cause}")
        yield chosen


@pytest.fixture
def make(backend):
    """Start sandboxes with a policy of the test's own. They are closed after it."""
    with contextlib.ExitStack() as stack:
        yield lambda **arguments: stack.enter_context(Sandbox(backend, **arguments))


@pytest.fixture(scope="session")
def _shared(backend):
    sandboxes = []
    yield sandboxes
    for sandbox in sandboxes:
        sandbox.close()


@pytest.fixture
def sb(backend, _shared):
    """A sandbox with the default policy. Tests share it, since a start takes seconds under emulation."""
    if not _shared or not _shared[-1].alive:
        _shared.append(Sandbox(backend))
    return _shared[-1]
