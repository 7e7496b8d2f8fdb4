import contextlib
import gc

import pytest

from isolate import Sandbox, UnsupportedError
from tests import selection
from tests.backends import skip_if_unavailable
from tests.conformance import targets
from tests.host import token
from tests.support import servers
from tests.support.index import Index

pytest_addoption = selection.pytest_addoption
pytest_collection_modifyitems = selection.pytest_collection_modifyitems


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each test's collection would walk all that is imported


@pytest.fixture(autouse=True)
def _garbage_is_the_tests_own():
    """What a test leaves open in a cycle fails that test, and not whichever runs at the next collection."""
    yield
    gc.collect()


@pytest.fixture(scope="session", params=targets.chosen())
def backend(request):
    """What to pass as `backend=`, once for each backend under test."""
    with contextlib.ExitStack() as stack:
        with skip_if_unavailable(request.param):
            chosen = stack.enter_context(targets.prepare(request.param))
            with Sandbox(chosen):
                pass
        yield chosen


def _declared(backend):
    return {difference.name: difference.text for difference in Sandbox(backend)._core.plan.differences}


@pytest.fixture
def differences(backend):
    """What the backend declares that it does otherwise than the rest, by name."""
    return _declared(backend)


@contextlib.contextmanager
def _skipping_declared_refusals(item):
    try:
        yield
    except UnsupportedError as error:
        for name, text in _declared(item.funcargs["backend"]).items() if "backend" in item.funcargs else ():
            if text in str(error):
                pytest.skip(f"a declared difference: {name}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _skipping_declared_refusals(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    for mark in item.iter_markers("unless_different"):
        for name in _declared(item.funcargs["backend"]).keys() & mark.args:
            pytest.skip(f"a declared difference: {name}")
    with _skipping_declared_refusals(item):
        return (yield)


@pytest.fixture
def tmp(sb):
    """The shared sandbox's directory for temporary files: /tmp, unless the backend declares otherwise."""
    return sb._core.plan.tmp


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


@pytest.fixture
def here(sb):
    """A new directory in the shared sandbox, by its absolute path."""
    path = f"{sb.workdir}/{token()}"
    sb.files.mkdir(path)
    return path


@pytest.fixture
def serve(monkeypatch, tmp_path_factory):
    """Start loopback servers, whose certificates the host trusts. They are stopped after the test."""
    servers.trust(monkeypatch, tmp_path_factory.mktemp("trust"))
    with contextlib.ExitStack() as stack:
        yield lambda name, **options: stack.enter_context(servers.serving(name, **options))


@pytest.fixture
def index(serve, monkeypatch):
    """An empty package index, which is the only one that `install` uses."""
    index = Index(serve("index.test"))
    index.use(monkeypatch)
    return index
