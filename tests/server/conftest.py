import pytest
from listening import start_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server") / "home") as server:
        yield server
