import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from isolate import Sandbox
from isolate.shared import landlock
from tests.backends import require
from tests.conformance import targets

# A kernel takes an older ABI's ruleset as that ABI's own kernel would. Under 2, seccomp has the most to do.
ABIS = sorted({landlock.abi(), min(landlock.abi(), 2)})


@pytest.fixture(scope="session")
def available():
    with targets.landlock() as name:
        return require(name)


@pytest.fixture(scope="session", params=ABIS, ids="abi{}".format)
def abi(request, available):
    return request.param


def _start(stack, abi, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(landlock, "abi", lambda: abi)
        return stack.enter_context(Sandbox("landlock", **arguments))


@pytest.fixture
def make(abi):
    with contextlib.ExitStack() as stack:
        yield lambda **arguments: _start(stack, abi, **arguments)


@pytest.fixture(scope="session")
def sb(abi):
    with contextlib.ExitStack() as stack:
        yield _start(stack, abi)


@pytest.fixture
def public():
    """A directory that every user can read, so that only the wall keeps a root caller's code out."""
    path = Path(tempfile.mkdtemp(prefix="canaries-")).resolve()
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def ordinary_user():
    if os.geteuid() == 0:
        pytest.skip("root's code cannot write root's files")
