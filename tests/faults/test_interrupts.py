import pytest

from tests.faults.scenes.life import MOMENTS


def test_ctrl_c_anywhere_in_a_call_leaves_the_sandbox_usable(play, rounds):
    play("interrupts.ctrl_c_in_calls", 10 * rounds)


@pytest.mark.parametrize("moment", ["start", "close"])
def test_ctrl_c_leaves_nothing(play, moment, rounds):
    play("interrupts.ctrl_c_at", moment, 3 * rounds)


def test_ctrl_c_is_not_held_back_for_long(play, target):
    if target != "process":
        pytest.skip("the scene brings its own backend")
    play("interrupts.ctrl_c_in_a_step_that_never_ends")


def test_cancellation_anywhere(play, rounds):
    play("interrupts.cancel", 2 * rounds)


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_fork_anywhere(play, moment, rounds):
    play("interrupts.fork", moment, rounds)


def test_a_fork_is_refused_its_parents_pool(play):
    play("interrupts.fork_with_a_pool")
