"""Without no_new_privs only the bounding set holds a set-id program, so a fault in it has to be noticed."""

import pytest

from isolate import Mount, Sandbox, UnsupportedError
from isolate.describe.start_check import StartCheck, WallError
from isolate.session import start_request
from tests.backends import require
from tests.support import built
from tests.support import layers as support

KEEP_THE_BOUNDING_SET = "libc.prctl = lambda *words, call=libc.prctl: words[0] == 24 or call(*words)"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    require("process")
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch, built.cache(folder / "cache", patch):
        yield built.archive(folder, User="app")


@pytest.fixture
def layers(image):
    with support.removing() as layers:
        yield layers


def test_no_code_runs_if_a_set_id_program_could_gain_more(layers, image):
    layers.agent(KEEP_THE_BOUNDING_SET)
    with pytest.raises(WallError, match="kept capabilities"), Sandbox("process", image=image, as_built=True):
        pass


def test_nor_if_it_could_gain_nothing(layers, image):
    layers.agent("libc.prctl = lambda *words, call=libc.prctl: (call(38, 1), call(*words))[1]")
    with (
        pytest.raises(UnsupportedError, match="no_new_privs"),
        Sandbox("process", image=image, as_built=True),
    ):
        pass


def test_verify_notices_that_and_a_set_id_file(layers, image, tmp_path):
    layers.agent(KEEP_THE_BOUNDING_SET)
    layers.patch.setattr(StartCheck, "_privilege_faults", lambda *_: iter(()))
    compile_filter = start_request.compile_filter
    layers.patch.setattr(start_request, "compile_filter", lambda level, **_: compile_filter(level))
    layers.patch.setattr("isolate.verify.verify.LIMITS", ())
    with Sandbox("process", image=image, as_built=True, mounts=[Mount(tmp_path, "/out", "rw")]) as sb:
        failed = {check.name for check in sb.verify().checks if not check.passed}
    assert failed == {f"{name}{who}" for name in ("privileges", "set-id files") for who in ("", ", as root")}
