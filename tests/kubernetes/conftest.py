import pytest

from tests.kubernetes.cluster import control_plane


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
