import os
import time
from datetime import UTC, datetime

import pytest
from simulation import Simulation
from support import kill_home_processes

import jobdsl
from jobdsl.home import Home
from jobdsl.simulation import Rehearsal
from jobdsl.triggers import to_instant

os.environ["TZ"] = "UTC"
time.tzset()
for name in [name for name in os.environ if name.startswith("JOBDSL_")]:
    del os.environ[name]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A temporary home and working directory, with no standby unless the test enables `background`."""
    path = tmp_path / "home"
    monkeypatch.setenv("JOBDSL_HOME", str(path))
    monkeypatch.setenv("JOBDSL_BACKGROUND", "false")
    monkeypatch.setenv("JOBDSL_WORKERS", "2")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    yield path
    if (path / "runtime").exists():
        kill_home_processes(path)


@pytest.fixture
def session(home):
    with jobdsl.connect(home) as session:
        yield session


@pytest.fixture
def stage(home):
    """Real workers under a virtual clock, which starts on Monday 2027-01-04 at midnight UTC."""
    stage = Rehearsal(Home(home), to_instant(datetime(2027, 1, 4, tzinfo=UTC)))
    with stage.session:
        yield stage


@pytest.fixture
def sim(tmp_path):
    simulation = Simulation(tmp_path / "home")
    yield simulation
    simulation.close()
