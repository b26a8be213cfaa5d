import pytest
from dask_cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two workers of one thread each, shared by the tests that do not kill them."""
    cluster = Cluster(tmp_path_factory.mktemp("dask"))
    cluster.start_scheduler()
    cluster.start_worker("plain")
    cluster.start_worker("gpu", "--resources", "GPU=1")
    yield cluster
    cluster.close()


@pytest.fixture
def home(home, cluster, monkeypatch):
    monkeypatch.setenv("JOBDSL_DASK", cluster.address)
    return home
