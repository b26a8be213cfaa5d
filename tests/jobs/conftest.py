import pytest

import jobdsl


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Yield one session for all tests in a module that do not need their own home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JOBDSL_BACKGROUND", "false")
        with jobdsl.connect(tmp_path_factory.mktemp("home")) as session:
            yield session
