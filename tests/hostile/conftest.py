import contextlib

import pytest

from isolate import Limits, Sandbox
from isolate.session.files import transfer
from tests.host import token
from tests.waiting import seconds

from .agent import Impostor

OUTPUT = 256 * 1024


@pytest.fixture
def folder(tmp_path):
    """The one place where the host may write. A canary lies beside it."""
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder").chmod(0o755)  # as the agent says that its copy is
    (tmp_path / "canary").write_text(secret := token())
    before = (tmp_path / "canary").stat()
    yield tmp_path / "folder"
    after = (tmp_path / "canary").stat()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["canary", "folder"]
    assert ((tmp_path / "canary").read_text(), after.st_ctime_ns) == (secret, before.st_ctime_ns)


@pytest.fixture
def against(monkeypatch):
    """Start a sandbox whose agent then turns to `act`. With `hurry`, every deadline is that short."""
    monkeypatch.setattr(transfer, "_LEAST_TIMEOUT", 0)
    with contextlib.ExitStack() as stack:

        def start(act, *, hurry=None, from_the_start=False, **arguments):
            agent = Impostor(act, from_the_start=from_the_start, reply_timeout=hurry)
            limits = Limits(output=OUTPUT, disk="8MiB", timeout=hurry or seconds(30))
            sb = stack.enter_context(Sandbox(agent, limits=limits, **arguments))
            agent.turn()
            return sb

        yield start
