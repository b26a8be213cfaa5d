import pytest
from support import kill_home_processes

import jobdsl


@pytest.fixture(scope="module")
def shared_session(tmp_path_factory):
    """A session with one worker, so that consecutive runs use the same template."""
    directory = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("JOBDSL_BACKGROUND", "false")
        patch.setenv("JOBDSL_WORKERS", "1")
        with jobdsl.connect(directory / "home") as session:
            session.home.create()
            session.home.env_file.write_text(f"API_TOKEN='tok/en AAA111'\nIPYTHONDIR={directory / 'ipython'}")
            yield session
    kill_home_processes(directory / "home")
