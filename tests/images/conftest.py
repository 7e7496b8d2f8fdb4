import contextlib
import itertools

import pytest

from isolate.images import inventory, resolve
from isolate.images.store import Store
from tests.support import archives, engines
from tests.support import registry as registries


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    engines.hide_the_machines_own(monkeypatch, tmp_path)
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def pack(tmp_path):
    """Write an archive of these files under a new name."""
    numbers = itertools.count()
    return lambda files: archives.write(tmp_path / f"image-{next(numbers)}.tar", files)


@pytest.fixture
def unpack(pack, cleanup):
    """The root of an image with these layers, each a list of entries."""
    return lambda *layers: (
        resolve(pack(archives.oci_files([archives.tar(*layer) for layer in layers])), cleanup).root
    )


@pytest.fixture
def refused():
    """Expect an error, and the cache as it was."""

    @contextlib.contextmanager
    def check(error, match):
        store = Store()
        before = inventory.list_images(), store.contents("names")
        with pytest.raises(error, match=match):
            yield
        assert (inventory.list_images(), store.contents("names")) == before
        assert store.contents("work") == []

    return check


@pytest.fixture(scope="session")
def registry():
    with registries.running() as running:
        yield running


@pytest.fixture(scope="session", params=engines.KINDS)
def engine(request):
    with engines.running(request.param) as running:
        yield running
