import pytest

from jobdsl.lang import Interpreter
from jobdsl.values import to_text
from jobdsl.values.context import Context


@pytest.fixture
def context(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Context(home=tmp_path / "my home 100%")


@pytest.fixture
def run(context):
    """A function that runs a script and returns its last value."""
    return Interpreter(context).run


@pytest.fixture
def show(run):
    return lambda source: to_text(run(source))
