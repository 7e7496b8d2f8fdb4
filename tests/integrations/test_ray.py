import pytest

from . import ray_cluster


@pytest.mark.timeout(400)
def test_placement_grading_and_the_death_of_a_node():
    assert ray_cluster.run_confined("scenario") == 0
