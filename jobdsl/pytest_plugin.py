"""The pytest fixtures for testing jobs. pytest imports this module at every start, so it defers its other imports."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jobdsl.api.session import Session


@pytest.fixture
def jobdsl_session(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Session]:
    """Yield a session on an empty temporary home, which replaces every other home during the test.

    That includes subprocesses and runs. No mail or alert is sent, and active runs are cancelled after the test.
    """
    from jobdsl.api.session import connect
    from jobdsl.home import Home
    from jobdsl.simulation import build_sandbox_variables, cancel_active_runs

    home = Home(tmp_path_factory.mktemp("jobdsl-home").resolve())
    home.create()
    # The test's own `monkeypatch.undo()` must not end the redirection.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in build_sandbox_variables(Home.find(), home).items():
            patch.setenv(name, value)
        for name in os.environ.keys() & {"JOBDSL_RUN", "JOBDSL_PASSWORD"}:
            patch.delenv(name)
        with connect() as session:
            yield session
            cancel_active_runs(session)


@pytest.fixture
def jobdsl_home(jobdsl_session: Session) -> Path:
    """Return the directory of the temporary home of `jobdsl_session`, which replaces every other home."""
    return jobdsl_session.home.path
