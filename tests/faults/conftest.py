import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests import host
from tests.backends import require, skip_if_unavailable
from tests.conformance import targets
from tests.waiting import seconds

WHOLE = bool(os.environ.get("ISOLATE_TEST_FAULTS"))
NAMES = targets.chosen() if WHOLE or os.environ.get("ISOLATE_TEST_BACKENDS") else ["process", "landlock"]
# How many points each scene tries, by what a start costs.
ROUNDS = {"process": 40, "landlock": 40, "gvisor": 8} if WHOLE else {}
FEW_ROUNDS = 4 if WHOLE else 2


@pytest.fixture(scope="session", params=NAMES)
def target(request):
    return request.param


@pytest.fixture(scope="session")
def backend(target):
    with contextlib.ExitStack() as stack:
        with skip_if_unavailable(target):
            chosen = stack.enter_context(targets.prepare(target))
        yield require(chosen)


@pytest.fixture
def rounds(target):
    return ROUNDS.get(target, FEW_ROUNDS)


@pytest.fixture
def place():
    """An empty directory that a root caller's guest can reach too."""
    path = Path(tempfile.mkdtemp(prefix="faults-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def play(backend, place):
    """Run `scenes.MODULE.FUNCTION(backend, ...)` in a new program, with an empty TMPDIR and directory."""

    def play(scene, *arguments, **options):
        for name in ("tmp", "work"):
            (place / name).mkdir()
        (place / "tmp").chmod(0o1777)
        module, function = scene.split(".")
        script = f"""
            import faulthandler, signal
            from tests import census
            from tests.faults.scenes.{module} import {function}
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm({int(seconds(590 if WHOLE else 110))})  # so that a hang shows where it is
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
            census.adopt_orphans()
            {function}(backend, *{arguments!r})
        """
        env = {**os.environ, "TMPDIR": str(place / "tmp")}
        with host.caller(backend, script, env=env, cwd=place / "work", **options) as child:
            assert child.wait() == 0

    return play
