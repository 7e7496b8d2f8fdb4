import os

import pytest

from tests.faults.conftest import WHOLE
from tests.faults.scenes.life import MOMENTS
from tests.support import engines


def test_the_first_start_runs_out_of_descriptors(play):
    play("shortage.first_start_without_descriptors", 1 if WHOLE else 3)


@pytest.mark.parametrize("work", ["planning", "listing"])
def test_preparing_runs_out_of_descriptors(play, target, work):
    if target != "process":
        pytest.skip("it is the same for all")
    play(f"shortage.{work}_without_descriptors")


@pytest.mark.parametrize("moment", MOMENTS)
def test_descriptors_run_out(play, moment, rounds):
    play("shortage.descriptors_run_out", moment, rounds)


def test_a_full_disk(play, target):
    # An engine does not see the scene's mounts, and landlock refuses images, and root's "rw" mounts.
    is_engine, is_landlock = target in engines.KINDS, target == "landlock"
    can_mount = not is_engine and not (is_landlock and os.geteuid() == 0)
    play("shortage.full_disk", can_mount, not is_engine and not is_landlock)
