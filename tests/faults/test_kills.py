import pytest

from tests.faults.scenes.life import MOMENTS
from tests.support import engines

# Who can be killed besides the owner.
# The runtime is the agent's parent: the supervisor, runsc, conmon or a shim.
VICTIMS = {
    "process": ("fork server", "watchdog", "agent"),
    "landlock": ("fork server", "watchdog", "agent", "runtime", "deputy"),
    "gvisor": ("fork server", "watchdog", "agent", "runtime", "gofer"),
    **dict.fromkeys(engines.KINDS, ("reaper", "watchdog", "agent", "runtime")),
}

pytestmark = pytest.mark.parametrize("moment", MOMENTS)


def test_the_owner(play, moment, rounds):
    play("kills.kill_owner", moment, rounds)


@pytest.mark.parametrize("victim", sorted({victim for victims in VICTIMS.values() for victim in victims}))
def test_a_helper(play, target, victim, moment, rounds):
    if victim not in VICTIMS.get(target, ()):
        pytest.skip("not every backend has this process")
    play("kills.kill_helper", victim, moment, rounds)


def test_the_engine(play, target, moment, rounds):
    if target not in engines.KINDS:
        pytest.skip("not every backend has this process")
    play("kills.kill_engine", target, moment, rounds)
